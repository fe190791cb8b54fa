"""Writes one mix of a merged model's experts as a checkpoint of the stock class."""

import copy
from pathlib import Path

from torch import Tensor
from transformers import GenerationConfig, PreTrainedTokenizerBase

from mediator_hf.checkpoints import meta_model
from mediator_hf.checkpoints.model.architecture import set_tying
from mediator_hf.repository.chat_templates import default_template
from mediator_hf.repository.writer import stored_as
from mediator_hf.runtime.configuration_mediator import WHOLE_BATCH_SETTINGS
from mediator_hf.runtime.experts import Mix, blended
from mediator_hf.runtime.modeling_mediator import MediatorForCausalLM
from mediator_hf.runtime.routed_modules import tied_names


def mixed_weights(model: MediatorForCausalLM, mix: Mix) -> dict[str, Tensor]:
    """The stock state dict with the mix's deltas added, less the aliases of tied tensors."""
    backbone, aliases = model.backbone, tied_names(model.backbone)
    weights = {
        name: tensor for name, tensor in backbone.state_dict().items() if name not in aliases
    }
    for index, name in enumerate(model.config.tensor_names):
        if parts := model.experts.parts(mix, str(index)):
            centre = weights[name]
            weights[name] = stored_as(blended(centre, parts), centre.dtype, name)
    return weights


def write_stock(model: MediatorForCausalLM, mix: Mix, folder: Path, untie: bool = False) -> None:
    """An empty mix is the centre. Stock code saves it, so the files have the stock names."""
    config, weights = copy.deepcopy(model.config.text_config), mixed_weights(model, mix)
    for alias, name in tied_names(model.backbone).items():
        weights[alias] = weights[name].clone() if untie else weights[name]
    if untie:
        set_tying(config, False)
    stock = meta_model(config)
    stock.load_state_dict(weights, assign=True)
    stock.tie_weights()
    stock.generation_config = copy.deepcopy(model.generation_config)
    if mix:
        stock.generation_config = own_generation_config(model, leader(mix))
        if ends := model.config.end_tokens[leader(mix)]:
            stock.config.get_text_config().eos_token_id = ends[0]
    stock.save_pretrained(folder)


def leader(mix: Mix) -> int:
    return max(mix, key=lambda part: part[1])[0]


def own_generation_config(model: MediatorForCausalLM, expert: int) -> GenerationConfig:
    """Stop where the expert stops, and never write a token that it did not have."""
    config, generation = model.config, copy.deepcopy(model.generation_config)
    generation.update(
        **{name: config.expert_sampling[expert].get(name) for name in config.shared_sampling}
    )
    own = config.expert_sampling[expert]
    generation.update(**{name: own[name] for name in own if name in WHOLE_BATCH_SETTINGS})
    if ends := list(config.end_tokens[expert]):
        generation.eos_token_id = ends
    if unknown := [token for span in config.unknown_tokens[expert] for token in range(*span)]:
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
