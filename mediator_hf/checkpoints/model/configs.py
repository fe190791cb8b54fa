"""Load a config, and find the fields in which two configs compute differently."""

import copy
import inspect
import re
from typing import Any

from transformers import CONFIG_MAPPING, AutoConfig, PreTrainedConfig

from mediator_hf.checkpoints.problems import reading
from mediator_hf.checkpoints.sources import Source
from mediator_hf.runtime.errors import CheckpointError

from .architecture import meta_model

# Bookkeeping, training settings, and what the merge reconciles itself.
_HARMLESS = re.compile(
    r"_.*|.*_token_ids?|.*(dropout|pdrop|layerdrop).*|output_(attentions|hidden_states|router_logits)"
    r"|summary_.*|.*_loss_coef|router_jitter_noise|initializer_range|init_std|pretraining_tp"
    r"|architectures|transformers_version|dtype|use_cache|cache_implementation"
    r"|return_dict|id2label|label2id|problem_type|chunk_size_feed_forward"
    r"|vocab_size|tie_word_embeddings|max_window_layers|use_sliding_window|type"
    r"|num_nextn_predict_layers|(.*_)?mtp(_.*)?"
)
# transformers honours these on any config, whether or not its class declares them.
_ALWAYS_READ = ("sliding_window", "attention_chunk_size", "is_causal", "rope_parameters")
_LENGTH = "max_position_embeddings"


def load_config(source: Source) -> PreTrainedConfig:
    """Return the config as it was saved, which may hold more than a language model.

    A quantized model, a merge, and a model that needs code from its repository are refused.
    """
    if "config.json" not in source.sizes:
        raise CheckpointError("found neither config.json nor adapter_config.json")
    stored = source.json("config.json")
    parts = [part for part in (stored, stored.get("text_config")) if isinstance(part, dict)]
    marks = (part.get(key) for part in parts for key in ("quantization_config", "quantization"))
    if quantization := next(filter(None, marks), None):
        method = quantization.get("quant_method") if isinstance(quantization, dict) else None
        raise CheckpointError(
            f"is quantized{f' with {method}' if method else ''}; supply the 16- or 32-bit "
            "checkpoint that it was made from, or its LoRA adapter"
        )
    model_type = stored.get("model_type")
    if model_type == "mediator":
        raise CheckpointError("is itself a merge; export one of its experts and supply that")
    if stored.get("auto_map") and str(model_type) not in CONFIG_MAPPING:
        raise CheckpointError(
            f"the model type {model_type!r} needs the repository's own modelling code, which a "
            "merged repository cannot carry, even with --trust-remote-code"
        )
    with reading("config.json"):
        config = AutoConfig.from_pretrained(source.folder, trust_remote_code=False)
    vars(config).pop("auto_map", None)
    return config


def differences(config: PreTrainedConfig, base: PreTrainedConfig) -> list[str]:
    """Return a line for each field that makes a model compute otherwise than the base does."""
    if config.model_type != base.model_type:
        return [f"model_type is {config.model_type!r}, but the base's is {base.model_type!r}"]
    ours, theirs = _behaviour(config.get_text_config()), _behaviour(base.get_text_config())
    length = base.attribute_map.get(_LENGTH, _LENGTH)
    if ours.get(length) != theirs.get(length) and all(map(_length_is_a_limit, (config, base))):
        ours[length] = theirs.get(length)
    return [
        f"{field} is {ours.get(field)!r}, but the base's is {theirs.get(field)!r}"
        for field in sorted(ours.keys() | theirs.keys())
        if ours.get(field) != theirs.get(field)
    ]


def keep_longest_limit(config: PreTrainedConfig, inputs: list[PreTrainedConfig]) -> None:
    """Give `config` the longest of the inputs' limits on length.

    `differences` has made sure that they differ only where that changes no logit.
    """
    lengths = {getattr(saved.get_text_config(), _LENGTH, None) or 0 for saved in inputs}
    if len(lengths) > 1:
        setattr(config.get_text_config(), _LENGTH, max(lengths))


def _length_is_a_limit(config: PreTrainedConfig) -> bool:
    """Return whether max_position_embeddings takes no part in the arithmetic."""
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    # Some models have a rope for each type of layer.
    for settings in [value for value in rope.values() if isinstance(value, dict)] or [rope]:
        kind = settings.get("rope_type", "default")
        # These two take a missing factor from the length, and dynamic rope starts to scale at it.
        needed = {"yarn": ["factor"], "longrope": ["factor", "attention_factor"]}.get(kind)
        if "dynamic" in kind or (needed and all(settings.get(name) is None for name in needed)):
            return False
    shapes = []
    for length in (64, 128):
        trial = copy.deepcopy(config)
        with reading("the architecture"):
            setattr(trial.get_text_config(), _LENGTH, length)
            shapes.append([tensor.shape for tensor in meta_model(trial).state_dict().values()])
    # Learned positions have a row each.
    return shapes[0] == shapes[1]


def _behaviour(config: PreTrainedConfig) -> dict[str, Any]:
    """Return the fields that the forward pass depends on. Loading has updated older spellings."""
    declared = {*inspect.signature(type(config).__init__).parameters, *_ALWAYS_READ}
    fields = {name: value for name, value in vars(config).items() if name in declared}
    if fields.get("layer_types") and "sliding_attention" not in fields["layer_types"]:
        fields.pop("sliding_window", None)
    return _flatten(fields)


def _flatten(fields: dict[str, Any]) -> dict[str, Any]:
    """Return nested fields under dotted names, without the harmless ones."""
    flat: dict[str, Any] = {}
    for name, value in fields.items():
        if _HARMLESS.fullmatch(str(name)):
            continue
        if isinstance(value, (dict, PreTrainedConfig)):
            inner = _flatten(value) if isinstance(value, dict) else _behaviour(value)
            flat |= {f"{name}.{key}": item for key, item in inner.items()}
        else:
            flat[name] = list(value) if isinstance(value, tuple) else value
    return flat
