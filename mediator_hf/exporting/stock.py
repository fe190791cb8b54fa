"""Write a merged model under one route as a checkpoint of the stock class."""

import copy
from pathlib import Path

from torch import Tensor
from transformers import GenerationConfig, PreTrainedTokenizerBase

from mediator_hf.checkpoints import meta_model
from mediator_hf.checkpoints.model.architecture import set_tying
from mediator_hf.repository.chat_templates import default_template
from mediator_hf.repository.writer import stored_as
from mediator_hf.runtime.deltas import blended
from mediator_hf.runtime.modeling_mediator import MediatorForCausalLM
from mediator_hf.runtime.preparation import Arguments, prepare_request
from mediator_hf.runtime.routed_modules import tensor_layers, tied_names
from mediator_hf.runtime.routes import Route


def routed_weights(model: MediatorForCausalLM, route: Route | None) -> dict[str, Tensor]:
    """Return the stock state dict under a route of one row, less the aliases of tied tensors."""
    backbone, aliases = model.backbone, tied_names(model.backbone)
    weights = {
        name: tensor for name, tensor in backbone.state_dict().items() if name not in aliases
    }
    if route is None:
        return weights
    names = model.config.tensor_names
    # A route that does not differ by layer has one entry, which stands for them all.
    by_layer = route.coefficients.reshape(-1, len(route.names)).tolist()
    for index, (name, layer) in enumerate(zip(names, tensor_layers(backbone, names), strict=True)):
        parts = [
            (delta, coefficient)
            for expert, coefficient in enumerate(by_layer[layer % len(by_layer)])
            if coefficient and (delta := model.experts.delta(expert, str(index))) is not None
        ]
        if parts:
            weights[name] = stored_as(blended(weights[name], parts), weights[name].dtype, name)
    return weights


def write_stock(
    model: MediatorForCausalLM, route: Route | None, folder: Path, untie: bool = False
) -> None:
    """Write the centre if there is no route. Stock code saves it, under the stock names."""
    config, weights = copy.deepcopy(model.config.text_config), routed_weights(model, route)
    for alias, name in tied_names(model.backbone).items():
        weights[alias] = weights[name].clone() if untie else weights[name]
    if untie:
        set_tying(config, False)
    stock = meta_model(config)
    stock.load_state_dict(weights, assign=True)
    stock.tie_weights()
    stock.generation_config = copy.deepcopy(model.generation_config)
    if route:
        stock.generation_config = routed_generation_config(model, route)
        if ends := stock.generation_config.eos_token_id:
            stock.config.get_text_config().eos_token_id = ends[0]
    stock.save_pretrained(folder)


def routed_generation_config(model: MediatorForCausalLM, route: Route) -> GenerationConfig:
    """Return the settings under which a stock model answers as the merge does on this route."""
    generation = copy.deepcopy(model.generation_config)
    request = prepare_request(model, route, Arguments({}, generation))
    generation.update(**request.settings, eos_token_id=request.end_tokens or None)
    if unknown := [token for span in request.unknown_tokens for token in range(*span)]:
        generation.suppress_tokens = sorted({*unknown, *(generation.suppress_tokens or ())})
    return generation


def adopt_conventions(
    tokenizer: PreTrainedTokenizerBase, end_tokens: list[int], template: str | None
) -> None:
    """Other engines take an expert's end token and chat template from the tokenizer's files."""
    template = template or default_template(tokenizer)
    end = tokenizer.convert_ids_to_tokens(end_tokens[0]) if end_tokens else None
    if end and end != tokenizer.eos_token:
        if template and "eos_token" in template:
            # The template must render as it did in the merged model.
            template = f"{{% set eos_token = {tokenizer.eos_token or ''!r} %}}\n{template}"
        tokenizer.eos_token = end
    if template != default_template(tokenizer):
        named = tokenizer.chat_template
        tokenizer.chat_template = (
            named | {"default": template} if isinstance(named, dict) else template
        )
