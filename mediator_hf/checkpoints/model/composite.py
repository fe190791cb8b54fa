"""Find the language model inside a checkpoint that also reads images or sound."""

import copy

from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING, PreTrainedConfig

from mediator_hf.runtime.errors import CheckpointError

# These have no causal LM class. Their rope has three axes, which coincide on text, and there they
# compute what the family that they were built from does with these settings.
_TEXT_FAMILIES: dict[str, tuple[str, dict[str, bool]]] = {
    "qwen2_vl_text": ("qwen2", {}),
    "qwen2_5_vl_text": ("qwen2", {}),
    "qwen3_vl_text": ("qwen3", {}),
    "qwen3_vl_moe_text": ("qwen3_moe", {"norm_topk_prob": True}),
    "glm4v_text": ("glm4", {}),
    "glm4v_moe_text": ("glm4_moe", {}),
}


def is_composite(config: PreTrainedConfig) -> bool:
    """Return whether a config wraps that of a language model."""
    return isinstance(getattr(config, "text_config", None), PreTrainedConfig)


def causal_config(saved: PreTrainedConfig) -> PreTrainedConfig:
    """Return the config of the stock causal LM that computes what the checkpoint does on text."""
    text = _language_model(saved) if is_composite(saved) else saved
    for config in (text, saved):
        if type(config) in MODEL_FOR_CAUSAL_LM_MAPPING and not saved.is_encoder_decoder:
            return config
    if text is saved or saved.is_encoder_decoder:
        raise CheckpointError(f"the model type {saved.model_type!r} is not a causal language model")
    raise CheckpointError(
        f"transformers has no causal language model class for {text.model_type!r}, the language "
        f"model of {saved.model_type!r}"
    )


def _language_model(saved: PreTrainedConfig) -> PreTrainedConfig:
    text = copy.deepcopy(saved.text_config)
    if text.model_type in _TEXT_FAMILIES:
        text = _in_text_family(text)
    text.dtype = saved.dtype or text.dtype
    # The head belongs to the outer model, so either config may be the one that ties it.
    text.tie_word_embeddings = any(
        getattr(config, "tie_word_embeddings", False) for config in (saved, text)
    )
    if type(text) in MODEL_FOR_CAUSAL_LM_MAPPING:
        text.architectures = [MODEL_FOR_CAUSAL_LM_MAPPING[type(text)].__name__]
    vars(text).pop("auto_map", None)
    return text


def _in_text_family(text: PreTrainedConfig) -> PreTrainedConfig:
    """Rewrite a config that has no causal LM class as one of the family it was built from."""
    family, settings = _TEXT_FAMILIES[text.model_type]
    fields = text.to_dict() | settings
    del fields["model_type"]
    rope = {
        key: value
        for key, value in fields["rope_parameters"].items()
        if not key.startswith("mrope") and key != "type"
    }
    fields["rope_parameters"] = rope
    fields.setdefault("head_dim", text.hidden_size // text.num_attention_heads)
    return CONFIG_MAPPING[family](**fields)


def towers(saved: PreTrainedConfig) -> str:
    """Return in words, such as "vision tower", what a model holds beside its language model."""
    present = [name for name in saved.sub_configs if getattr(saved, name, None) is not None]
    kinds = [kind for kind in ("vision", "audio") if any(kind in name for name in present)]
    return " and ".join(kinds or ["input"]) + (" towers" if len(kinds) > 1 else " tower")
