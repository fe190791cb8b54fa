"""Makes a stock model's modules follow the active route.

Each routed module gets a subclass. An override on the instance would not survive loading, and
accelerate's offloading wraps `forward`, so inside it the weights are always present.
"""

import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from .configuration_mediator import MediatorConfig
from .errors import OptionError
from .route_context import ACTIVE, RouteContext
from .route_passes import call_by_route, passing_class
from .routed_general import general_forward, lend
from .routed_linear import linear_forward
from .wrappers import check_layer, check_wrapper, class_name, is_routed

LINEAR_FORWARDS = (nn.Linear.forward, Conv1D.forward)


class Absent:
    """Hides an inherited class attribute from hasattr."""

    def __get__(self, instance: Any, owner: type) -> Any:
        raise AttributeError


def is_linear(module: nn.Module) -> bool:
    return type(module).forward in LINEAR_FORWARDS


class RoutedEmbedding(nn.Embedding):
    """Sits below a model's own subclass, whose scaling or offsets therefore still apply."""

    routed: dict[str, str]

    def forward(self, input: Tensor) -> Tensor:
        context = ACTIVE.get()
        if context is None:
            return super().forward(input)
        return context.embed(self, input)


@functools.cache
def routed_class(stock: Any, linear: bool, irregular: bool, leaf: bool) -> type:
    # A Hub kernel would replace our forward with one that knows nothing of deltas.
    members: dict[str, Any] = {"kernel_layer_name": Absent(), "__module__": stock.__module__}
    members |= {"stock_forward": stock.forward, "is_conv1d": issubclass(stock, Conv1D)}
    if irregular:
        members["__getattr__"] = lend
    if issubclass(stock, nn.Embedding):
        bases = (RoutedEmbedding,) if stock is nn.Embedding else (stock, RoutedEmbedding)
        return type(stock.__name__, bases, members)
    # An irregular module may keep state on itself, which a twin would lose.
    if leaf:
        members["forward"] = linear_forward if linear else general_forward
    return type(stock.__name__, (stock,), members)


def holds_experts(module: nn.Module) -> bool:
    """Such a module needs a forward of ours, to take its matrices one at a time."""
    stacked = any(own.ndim > 2 for own in module.parameters(recurse=False))
    # transformers wraps the forward of the layers that it can run as one grouped product.
    return stacked and hasattr(type(module).forward, "__wrapped__")


def note_shape(backbone: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if (context := ACTIVE.get()) is not None:
        inputs = args[0] if args else kwargs.get("input_ids")
        batch, tokens = (kwargs["inputs_embeds"] if inputs is None else inputs).shape[:2]
        context.begin(batch, tokens, kwargs.get("logits_to_keep"))
        if inputs is None:
            context.reached.add(backbone.get_input_embeddings())


def hide_unknown_tokens(backbone: nn.Module, args: tuple[Any, ...], output: Any) -> None:
    if (context := ACTIVE.get()) is not None and any(context.config.unknown_tokens):
        output.logits = output.logits.clone() if output.logits.requires_grad else output.logits
        context.hide_unknown_tokens(output.logits)


class Site(NamedTuple):
    """A module that has deltas, as the stock model builds it. `routed` maps the names of its
    parameters to their indices in the config's tensor_names, as text. Its deltas stay `transposed`
    if a quantiser turns a Conv1D into a linear layer."""

    routed: dict[str, str]
    stock_class: type
    linear: bool
    transposed: bool
    is_head: bool
    irregular: bool


def tied_names(model: PreTrainedModel) -> dict[str, str]:
    """Each later name of a tied parameter, with the first, under which it is stored. transformers'
    own table may point the other way."""
    ties, firsts = model.all_tied_weights_keys, dict[str, str]()
    return {
        name: first
        for name, _ in model.named_parameters(remove_duplicate=False)
        if (first := firsts.setdefault(ties.get(name, name), name)) != name
    }


def find_sites(backbone: PreTrainedModel, config: MediatorConfig) -> dict[str, Site]:
    indices = {
        name: str(index)
        for index, name in enumerate(config.tensor_names)
        if any(specs[index] for specs in config.deltas)
    }
    for alias, name in tied_names(backbone).items():
        if name in indices:
            indices[alias] = indices[name]
    irregular_indices = {indices[n] for n in config.irregular_tensors if n in indices}
    sites: dict[str, Site] = {}
    head = backbone.get_output_embeddings()
    for name, index in indices.items():
        owner, _, parameter = name.rpartition(".")
        module = backbone.get_submodule(owner)
        own = (f"{owner}.{other}".lstrip(".") for other in module._parameters)
        irregular = any(indices.get(other) in irregular_indices for other in own)
        kind = type(module), is_linear(module), isinstance(module, Conv1D), module is head
        sites.setdefault(owner, Site({}, *kind, irregular)).routed[parameter] = index
    return sites


def install_hooks(backbone: PreTrainedModel) -> None:
    backbone.register_forward_pre_hook(note_shape, with_kwargs=True)
    backbone.register_forward_hook(hide_unknown_tokens)


def module_at(backbone: Any, name: str) -> Any:
    """It may lie inside wrappers, such as torch.compile's. None if its layer has been removed."""
    module = backbone
    for part in filter(None, name.split(".")):
        if part in module._modules:
            module = module._modules[part]
        elif isinstance(module, nn.ModuleList):
            return None
        elif owner := next((own for own in module.modules() if part in own._modules), None):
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
    """Safe to repeat, since a quantiser or an adapter may replace modules at any time."""
    for name, site in sites.items():
        if (module := module_at(backbone, name)) is None:
            continue
        check_layer(module, name, site.stock_class, site.linear, site.routed)
        if not is_routed(module):
            stock: type = type(module)
            leaf = not site.irregular or site.linear or holds_experts(module)
            module.routed, module.transposed = site.routed, site.transposed
            module.is_head = site.is_head
            module.__class__ = routed_class(stock, site.linear, site.irregular, leaf)
    irregular = any(site.irregular for site in sites.values())
    if irregular and type(backbone).__call__ is not call_by_route:
        model_class: type = type(backbone)
        backbone.__class__ = passing_class(model_class)


@torch.compiler.disable
def check_reached(context: RouteContext, backbone: PreTrainedModel, sites: dict[str, Site]) -> None:
    """Fused code may read a module's weight and never call the module."""
    depth = getattr(backbone.config.get_text_config(), "num_hidden_layers", math.inf)
    for name in sites if 0 < len(context.reached) < len(sites) else ():
        # An early exit lowers the config's number of layers.
        layer = next((int(part) for part in name.split(".") if part.isdigit()), -1)
        if sites[name].irregular:
            continue
        if layer < depth and (own := module_at(backbone, name)) and own not in context.reached:
            raise OptionError(
                f"{name} was never called, so its delta was lost. Something has replaced its "
                f"forward or that of {class_name(parent_of(backbone, name))}."
            )


def parent_of(backbone: nn.Module, name: str) -> nn.Module:
    module = module_at(backbone, name)
    return next(own for own in backbone.modules() if module in own._modules.values())
