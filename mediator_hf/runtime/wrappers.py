"""Accept the quantisers and adapters under which every delta applies, and refuse others by name."""

from collections.abc import Iterable
from typing import Any

from torch import nn

from .errors import OptionError
from .routed_layers import is_plain

QUANTIZERS = ("bitsandbytes", "torchao")
ADVICE = (
    "Use bitsandbytes or torchao, or export an expert with `mediator export` and quantise that."
)
QUANTIZED_LINEARS = ("bitsandbytes.Linear4bit", "bitsandbytes.Linear8bitLt")
# The values of init_lora_weights that leave the base alone. PiSSA, OLoRA and others rewrite it.
PLAIN_INITIALISATIONS = ("true", "false", "gaussian", "eva", "orthogonal", "mica", "nora")
# With one of these options, a LoRA adapter is more than a change of some matrices.
UNSUPPORTED_LORA_OPTIONS = ("alora_invocation_tokens", "layer_replication", "lora_bias")
# MiCA only freezes one of its factors.
PLAIN_VARIANTS = ("MiCALinearVariant",)
# Each calls the layer that it wraps, and adds to its output.
LORA_LAYERS = ("Linear", "Linear4bit", "Linear8bitLt", "TorchaoLoraLinear")


def class_name(instance: Any) -> str:
    kind = type(instance)
    return f"{kind.__module__.partition('.')[0]}.{kind.__name__}"


def is_routed(module: nn.Module) -> bool:
    return hasattr(type(module), "stock_forward")


def check_quantizer(settings: Any) -> None:
    """Refuse an unknown quantiser. `settings` is a quantization_config, as an object or saved."""
    if settings is None:
        return
    values = settings if isinstance(settings, dict) else vars(settings)
    method = values.get("quant_method") or getattr(settings, "quant_method", None)
    if method is None and (values.get("load_in_4bit") or values.get("load_in_8bit")):
        return
    if (name := getattr(method, "value", method)) not in QUANTIZERS:
        raise OptionError(f"Quantising with {name} could lose the experts' deltas. {ADVICE}")


def check_wrapper(module: Any, name: str) -> None:
    """Refuse a layer of PEFT's that would not call the routed module that it wraps."""
    if not type(module).__module__.startswith("peft."):
        return
    is_lora = ".lora." in type(module).__module__ and type(module).__name__ in LORA_LAYERS
    variants = [*getattr(module, "lora_variant", {}).values()]
    variants = [variant for variant in variants if type(variant).__name__ not in PLAIN_VARIANTS]
    if variants or not is_lora:
        kind = type(variants[0] if variants else module)
        raise OptionError(
            f"{name} is wrapped in {kind.__module__}.{kind.__name__}, which would not see its "
            "delta. Only plain LoRA adapters work on a merged model."
        )


def check_layer(
    module: nn.Module, name: str, stock: type, linear: bool, parameters: Iterable[str]
) -> None:
    """Refuse a module that has become something to whose `parameters` no delta can be added."""
    if not is_routed(module):
        known = type(module) is stock or (linear and type(module) is nn.Linear)
        if not known and not (linear and class_name(module) in QUANTIZED_LINEARS):
            raise OptionError(f"{class_name(module)} would lose the delta of {name}. {ADVICE}")
        if "forward" in vars(module):
            raise OptionError(
                f"{name} was replaced and hooked after loading, and has lost its delta."
            )
    for parameter in parameters:
        value = module._parameters.get(parameter)
        if is_plain(value):
            continue
        if value is None:
            raise OptionError(
                f"{class_name(module)} hides {name}.{parameter}, whose delta would be lost."
            )
        multiplied = linear or isinstance(module, nn.Linear)
        if not multiplied or class_name(value).partition(".")[0] not in QUANTIZERS:
            raise OptionError(
                f"{name}.{parameter} is a {class_name(value)}, to which no delta can be added. "
                "Only linear layers may be quantised, with bitsandbytes or torchao."
            )


def lora_fault(config: Any) -> str | None:
    """Say what in a LoraConfig would not act on a merge as it does on the base, or return None."""
    if getattr(config, "bias", "none") != "none":
        return f"bias={config.bias!r} would replace the centre's biases"
    start = getattr(config, "init_lora_weights", True)
    if str(start).lower() not in PLAIN_INITIALISATIONS:
        return f"init_lora_weights={start!r} changes the centre's weights"
    if options := [name for name in UNSUPPORTED_LORA_OPTIONS if getattr(config, name, None)]:
        return f"{options[0]} is not supported"
    for field in ("rank_pattern", "alpha_pattern", "exclude_modules"):
        value = getattr(config, field, None) or ()
        anchored = [value] if isinstance(value, str) else [key for key in value if key[:1] == "^"]
        for pattern in anchored:
            if "backbone" not in pattern and not pattern.lstrip("^(").startswith(".*"):
                return f"{field} has {pattern!r}, but modules' names here start with 'backbone.'"
    return None


def check_adapters(model: Any) -> None:
    """Refuse the adapters that PEFT has put on a merged model, unless all are plain LoRA."""
    if not (configs := getattr(model, "peft_config", None)):
        return
    faults = [lora_fault(config) for config in configs.values()]
    if hasattr(model.get_output_embeddings(), "base_layer"):
        faults.append("an adapter of the head brings the base's head with it")
    if fault := next(filter(None, faults), None):
        raise OptionError(f"This adapter does not work on a merged model: {fault}.")


def check_prompt_learning(model: nn.Module) -> None:
    """Refuse virtual tokens: PEFT adds them in a method that the backbone never calls."""
    owner = getattr(vars(model).get("prepare_inputs_for_generation"), "__self__", None)
    config = getattr(owner, "active_peft_config", None)
    if config is not None and config.is_prompt_learning:
        raise OptionError(
            f"generate() would ignore a {type(config).__name__} adapter. Only plain LoRA adapters "
            "work on a merged model."
        )
