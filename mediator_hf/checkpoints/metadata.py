"""Run every check that needs only configs and tokenizers, before any weights are fetched."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import torch
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from mediator_hf.notes import Note
from mediator_hf.runtime.errors import OptionError

from .input_loader import InputLoader
from .input_model import BASE, InputModel, experts_named
from .model.architecture import Architecture, largest_layer_bytes, total_bytes
from .model.composite import is_composite, towers
from .parents import agreed_base, check_adapter_bases
from .problems import reading
from .sources import Source
from .tokenizers.conversation import chat_templates, choose_template
from .tokenizers.shared import added_word_notes, choose_tokenizer, end_token_notes
from .watching import WatchedFiles

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


@dataclass(frozen=True)
class InputMetadata:
    """This describes inputs that fit together, as far as can be told without their weights.

    The sizes are estimates. `adapters` names the experts that are adapters, and `template_owner`
    the input whose chat template the merge keeps. `dtype` is None unless the user chose one.
    """

    config: PreTrainedConfig
    base_source: str
    model_bytes: int
    largest_layer_bytes: int
    download_bytes: int
    adapters: set[str]
    notes: list[Note]
    dtype: torch.dtype | None
    template_owner: str
    inputs: dict[str, InputModel] = field(repr=False)  # the base first
    architecture: Architecture = field(repr=False)
    # The merged tokenizer starts from this one, which has the ids of the base's.
    base_tokenizer: PreTrainedTokenizerBase = field(repr=False)

    @property
    def folders(self) -> list[Path]:
        return [model.source.folder for model in self.inputs.values()]

    @property
    def files(self) -> list[WatchedFiles]:
        return [model.files for model in self.inputs.values()]

    @property
    def adapters_of_base(self) -> list[Source]:
        """Return the adapters that were trained on the base itself.

        An adapter of another expert is as far from the base as that expert, so it is left out.
        """
        return [
            model.source for model in self.inputs.values() if model.adapter and model.parent == BASE
        ]

    @property
    def adapters_size(self) -> float:
        """Return the size of the files of the `adapters_of_base`, in models."""
        return sum(source.adapter_bytes for source in self.adapters_of_base) / self.model_bytes

    @property
    def full_rank_experts(self) -> int:
        """Return how many experts differ from the base by more than low-rank factors."""
        return len(self.inputs) - 1 - len(self.adapters_of_base)

    def chat_template(self, name: str) -> str | None:
        """Return an input's default chat template, as it must read under the base's tokenizer."""
        return chat_templates(
            self.inputs[name].tokenizer_info, self.inputs[BASE].tokenizer_info
        ).get("default")


def read_metadata(
    base: str | None,
    experts: Mapping[str, str],
    *,
    trust_remote_code: bool = False,
    chat_template_from: str | None = None,
    dtype: str | None = None,
    adapter_base: Mapping[str, str] | None = None,
    keep_tokenizer: bool = False,
) -> InputMetadata:
    """Check the inputs against each other. One CheckpointError lists every problem.

    With `keep_tokenizer`, text is split as the base does even if no expert does so.
    """
    if dtype is not None and dtype not in DTYPES:
        raise OptionError(f"dtype must be one of {', '.join(DTYPES)}, not {dtype!r}")
    if BASE in experts:
        raise OptionError(f"an expert cannot be called {BASE!r}")
    adapter_base = adapter_base or {}
    check_adapter_bases(adapter_base, experts)
    loader = InputLoader(trust_remote_code, adapter_base)
    for name, spec in experts.items():
        loader.locate(name, str(spec))
    notes = []
    if base is None:
        with loader.problems.of(BASE):
            base = agreed_base(loader.sources, adapter_base)
            notes.append(Note("The base was taken from the experts' metadata.", "inferred_base"))
    if base is not None:
        loader.locate(BASE, str(base))
    loader.load([BASE, *experts])

    problems, inputs = loader.problems, loader.inputs
    if BASE in inputs:
        with problems.of(BASE), reading("the architecture"):
            architecture = Architecture(inputs[BASE].config)
        if chat_template_from not in experts.keys() - inputs.keys():
            with problems.of("--chat-template-from"):
                template_owner, template_notes = choose_template(inputs, chat_template_from)
    problems.raise_any()

    tokenizer, tokenizer_notes = choose_tokenizer(inputs, loader.base_tokenizer, keep_tokenizer)
    tokenizer_notes += added_word_notes(inputs, loader.base_tokenizer) + end_token_notes(inputs)
    config = inputs[BASE].config
    shapes = architecture.shapes(
        max(model.config.get_text_config().vocab_size for model in inputs.values()),
        tied=all(getattr(model.config, "tie_word_embeddings", False) for model in inputs.values()),
    )
    chosen_dtype = DTYPES[dtype] if dtype else None
    downloads = {model.source.folder: model.source.download_bytes() for model in inputs.values()}
    return InputMetadata(
        config=config,
        base_source=str(base),
        model_bytes=total_bytes(shapes, chosen_dtype or config.dtype or torch.float32),
        largest_layer_bytes=largest_layer_bytes(shapes),
        download_bytes=sum(downloads.values()),
        adapters=set(loader.adapters),
        notes=[*notes, *template_notes, *loader.notes, *tokenizer_notes, *_tower_notes(inputs)],
        dtype=chosen_dtype,
        template_owner=template_owner,
        inputs={name: inputs[name] for name in (BASE, *experts)},
        architecture=architecture,
        base_tokenizer=tokenizer,
    )


def _tower_notes(inputs: Mapping[str, InputModel]) -> list[Note]:
    """Say which vision or audio towers are left out. If the base has one, one note is enough."""
    owners = [
        name
        for name, model in inputs.items()
        if is_composite(model.saved_config) and not model.adapter
    ]
    return [
        Note(
            f"Only the language model was merged. The merge leaves out the "
            f"{towers(inputs[name].saved_config)} of {'the base' if name == BASE else name}, and "
            "so reads text only.",
            "tower_left_out",
            experts_named(name),
        )
        for name in ([BASE] if BASE in owners else owners)
    ]
