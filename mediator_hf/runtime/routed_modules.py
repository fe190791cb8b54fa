"""Make a stock model's modules follow the active route, and check that every delta is applied.

Each routed module gets a subclass. An override on the instance would not survive loading, and
accelerate's offloading wraps `forward`, so inside it the weights are always present.
"""

import functools
import importlib
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from .configuration_mediator import MediatorConfig
from .errors import OptionError
from .route_context import ACTIVE, RouteContext, route_checkpoints
from .routed_layers import (
    blended_parameter,
    following_routes,
    plan_embedding,
    plan_general,
    plan_linear,
)
from .routers import decoder_layers
from .routes import Route
from .wrappers import check_adapters, check_layer, check_wrapper, class_name, is_routed

# Their filters are short, and go to kernels that need a real tensor.
CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
LINEAR_FORWARDS = (nn.Linear.forward, Conv1D.forward)


class Site(NamedTuple):
    """Describes a module that has deltas, as the stock model builds it.

    Attributes:
        tensors: For each parameter that has deltas, its index in the config's tensor_names as text.
        layer: The number of its decoder layer, or -1 if it lies outside them.
        large: Its parameters that stock code will multiply by, and that are too large to blend.
        transposed: It is a Conv1D. Its deltas stay so if a quantiser makes a linear layer of it.
        irregular: The stock code reads one of its tensors from outside, or mixes rows before it.
    """

    tensors: dict[str, str]
    layer: int
    large: tuple[str, ...]
    stock_class: type
    linear: bool
    transposed: bool
    is_head: bool
    irregular: bool

    @property
    def files(self) -> tuple[str, ...]:
        """The optional files that it needs. This decides both what is imported and what ships."""
        needs = {"lazy_weight": self.large, "route_passes": self.irregular}
        return tuple(name for name, needed in needs.items() if needed)


def is_linear(module: nn.Module) -> bool:
    return type(module).forward in LINEAR_FORWARDS


def large_parameters(module: nn.Module) -> tuple[str, ...]:
    """Return the names of a module's stacks of matrices, or that of a linear layer's weight."""
    if isinstance(module, CONVOLUTIONS):
        return ()
    fewest_axes = 2 if isinstance(module, nn.Linear) else 3
    parameters = module.named_parameters(recurse=False)
    return tuple(name for name, parameter in parameters if parameter.ndim >= fewest_axes)


def tied_names(model: PreTrainedModel) -> dict[str, str]:
    """Map each later name of a tied parameter to the first, under which it is stored.

    transformers' table may point the other way.
    """
    ties, firsts = model.all_tied_weights_keys, dict[str, str]()
    return {
        name: first
        for name, _ in model.named_parameters(remove_duplicate=False)
        if (first := firsts.setdefault(ties.get(name, name), name)) != name
    }


def tensor_layers(model: PreTrainedModel, names: Sequence[str]) -> list[int]:
    """Return each stored tensor's index on the layer axis of a route. It is -1 outside a layer."""
    try:
        prefix = f"{decoder_layers(model)[0]}."
    except LookupError:
        return [-1] * len(names)
    depth = getattr(model.config.get_text_config(), "num_hidden_layers", 0)
    numbers = [
        int(name.removeprefix(prefix).partition(".")[0]) if name.startswith(prefix) else -1
        for name in names
    ]
    return [number if number < depth else -1 for number in numbers]


def find_sites(backbone: PreTrainedModel, config: MediatorConfig) -> dict[str, Site]:
    """Return the modules that any expert changes, by name."""
    indices = {
        name: index
        for index, name in enumerate(config.tensor_names)
        if any(expert.deltas[index] for expert in config.experts)
    }
    for alias, name in tied_names(backbone).items():
        if name in indices:
            indices[alias] = indices[name]
    irregular_indices = {indices[name] for name in config.irregular_tensors if name in indices}
    layers, head = tensor_layers(backbone, config.tensor_names), backbone.get_output_embeddings()
    sites: dict[str, Site] = {}
    for name, index in indices.items():
        owner, _, parameter = name.rpartition(".")
        module = backbone.get_submodule(owner)
        siblings = (f"{owner}.{other}".lstrip(".") for other in module._parameters)
        irregular = any(indices.get(sibling) in irregular_indices for sibling in siblings)
        site = Site(
            tensors={},
            layer=layers[index],
            large=large_parameters(module) if irregular or not is_linear(module) else (),
            stock_class=type(module),
            linear=is_linear(module),
            transposed=isinstance(module, Conv1D),
            is_head=module is head,
            irregular=irregular,
        )
        sites.setdefault(owner, site).tensors[parameter] = str(index)
    return sites


class Absent:
    """Hides an inherited class attribute from hasattr."""

    def __get__(self, instance: Any, owner: type) -> Any:
        raise AttributeError


class RoutedEmbedding(nn.Embedding):
    """Sits below a model's subclass of Embedding, whose scaling or offsets so still apply."""

    forward = following_routes(plan_embedding, nn.Embedding.forward)


def optional_file(name: str) -> Any:
    return importlib.import_module(f".{name}", __package__)


@functools.cache
def routed_class(stock: Any, linear: bool, files: tuple[str, ...], keeps_forward: bool) -> type:
    """Return the subclass of `stock` that follows routes, with the help of a site's `files`."""
    attributes: dict[str, Any] = {
        "__module__": stock.__module__,
        # A Hub kernel would replace our forward with one that knows nothing of deltas.
        "kernel_layer_name": Absent(),
        "stock_forward": stock.forward,
        "is_conv1d": issubclass(stock, Conv1D),
        "on_blend": blended_parameter,
    }
    if "lazy_weight" in files:
        attributes["on_blend"] = optional_file("lazy_weight").lazy_parameter
    if "route_passes" in files:
        attributes["__getattr__"] = optional_file("route_passes").routed_getattr
    if issubclass(stock, nn.Embedding):
        bases = (RoutedEmbedding,) if stock is nn.Embedding else (stock, RoutedEmbedding)
        return type(stock.__name__, bases, attributes)
    if not keeps_forward:
        planner = plan_linear if linear else plan_general
        attributes["forward"] = following_routes(planner, stock.forward)
    return type(stock.__name__, (stock,), attributes)


def module_at(backbone: Any, name: str) -> Any:
    """Find a module, even inside wrappers such as torch.compile's. A removed layer gives None."""
    module = backbone
    for part in filter(None, name.split(".")):
        if part in module._modules:
            module = module._modules[part]
        elif isinstance(module, nn.ModuleList):
            return None
        elif owner := next((inner for inner in module.modules() if part in inner._modules), None):
            module = owner._modules[part]
        else:
            kind = class_name(module)
            raise OptionError(f"{kind} has replaced {name}, whose delta would be lost.")
    if is_routed(module):
        return module
    check_wrapper(module, name)
    return next(filter(is_routed, module.modules()), module)


@torch.compiler.disable
def install_routing(backbone: PreTrainedModel, sites: dict[str, Site]) -> None:
    """Route every site. Call it often: a quantiser or an adapter may replace modules any time."""
    for name, site in sites.items():
        if (module := module_at(backbone, name)) is None:
            continue
        check_layer(module, name, site.stock_class, site.linear, site.tensors)
        if is_routed(module):
            continue
        keeps_forward = False
        if "route_passes" in site.files:
            passes = optional_file("route_passes")
            passes.install_passes(backbone)
            # An irregular module may keep state on itself, which a shallow copy would lose.
            keeps_forward = not site.linear and not passes.holds_experts(module)
        stock: type = type(module)
        module.site = site
        module.__class__ = routed_class(stock, site.linear, site.files, keeps_forward)


def note_shape(backbone: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if (context := ACTIVE.get()) is not None:
        inputs = args[0] if args else kwargs.get("input_ids")
        batch, tokens = (kwargs["inputs_embeds"] if inputs is None else inputs).shape[:2]
        context.begin(batch, tokens, kwargs.get("logits_to_keep"))
        if inputs is None:
            context.reached.add(backbone.get_input_embeddings())


def hide_unknown_tokens(backbone: nn.Module, args: tuple[Any, ...], output: Any) -> None:
    if (context := ACTIVE.get()) is not None and context.has_unknown_tokens:
        output.logits = context.hide_unknown_tokens(output.logits)


def install_hooks(backbone: PreTrainedModel) -> None:
    backbone.register_forward_pre_hook(note_shape, with_kwargs=True)
    backbone.register_forward_hook(hide_unknown_tokens)


def start_call(
    model: Any, route: Route, generating: bool, offloaded: bool, lengths: Sequence[int] | None
) -> RouteContext:
    """Check that a merged model can still apply every delta, and return a context for `route`."""
    check_adapters(model)
    install_routing(model.backbone, model.sites)
    context = RouteContext(model, route, generating, offloaded, lengths)
    if model.backbone.training:
        route_checkpoints(model.backbone)
        # An optimiser may have changed the weights that were folded.
        context.caches.folds.clear()
    return context


@torch.compiler.disable
def check_reached(context: RouteContext, backbone: PreTrainedModel, sites: dict[str, Site]) -> None:
    """Refuse a call in which fused code read a module's weight, and never called the module."""
    if not 0 < len(context.reached) < len(sites):
        return
    # An early exit lowers the config's number of layers.
    depth = getattr(backbone.config.get_text_config(), "num_hidden_layers", math.inf)
    for name, site in sites.items():
        layer = next((int(part) for part in name.split(".") if part.isdigit()), -1)
        if site.irregular or layer >= depth:
            continue
        if (module := module_at(backbone, name)) and module not in context.reached:
            parent = next(each for each in backbone.modules() if module in each._modules.values())
            raise OptionError(
                f"{name} was never called, so its delta was lost. Something has replaced its "
                f"forward or that of {class_name(parent)}."
            )


def kept_tensors(model: nn.Module) -> dict[tuple[nn.Module, str], Tensor]:
    """Return the recurrent state that a few models keep on their modules, and not in the cache."""
    return {
        (module, name): value
        for module in model.modules()
        for name, value in vars(module).items()
        if type(value) is Tensor
    }


def keep_tensors(model: nn.Module, states: dict[tuple[nn.Module, str], Tensor]) -> None:
    """Put back what `kept_tensors` returned, and set any newer state to None."""
    for (module, name), state in (dict.fromkeys(kept_tensors(model)) | states).items():
        vars(module)[name] = state
