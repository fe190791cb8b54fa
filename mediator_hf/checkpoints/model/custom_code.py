"""Write the notes on an input's modelling code, which a merge never runs."""

from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, PreTrainedConfig

from mediator_hf.checkpoints.input_model import BASE, experts_named
from mediator_hf.checkpoints.sources import Source
from mediator_hf.notes import Note, one_line

AUTO_CLASS = "AutoModelForCausalLM"


def stock_reference(config: PreTrainedConfig) -> str:
    """Return the stock class as `auto_map` would name it, such as modeling_phi3.Phi3ForCausalLM."""
    stock = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    return f"{stock.__module__.rpartition('.')[2]}.{stock.__name__}"


def _reference(source: Source) -> str:
    """Return the class that an input's `auto_map` names as its causal LM, or an empty text."""
    auto_map = source.json("config.json").get("auto_map")
    return str(auto_map.get(AUTO_CLASS) or "") if isinstance(auto_map, dict) else ""


def custom_code_notes(
    name: str, source: Source, config: PreTrainedConfig, base: Source | None
) -> list[Note]:
    """Tell a family's original code from code that may compute something else.

    Models such as Phi-3 shipped their code before transformers adopted it under the same name, and
    their fine-tunes inherit it. `base` is None if the base's config could not be read.
    """
    if not (reference := _reference(source)):
        return []
    repository, _, target = reference.rpartition("--")
    is_inherited = name == BASE or bool(repository) or base is None or bool(_reference(base))
    experts = experts_named(name)
    if is_inherited and target == stock_reference(config):
        text = f"{name} ships the code of its model family; transformers' version was used."
        return [Note(text, "own_code", experts)]
    text = (
        f"{name} has modelling code of its own ({one_line(target.rpartition('.')[2], 80)}). A "
        "merge can run only transformers' class, which may compute something else."
    )
    return [Note(text, "custom_code", experts)]
