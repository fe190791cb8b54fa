"""Measures what an adapter loses against the routed model."""

import torch
from torch import Tensor

from mediator_hf.merging.fidelity import divergence
from mediator_hf.merging.streaming import Reader, streamed_model
from mediator_hf.runtime.experts import blended

from .adapters import Adapter

ROWS, TOKENS = 4, 64


def _own_text(adapter: Adapter, expert: int, start: list[int]) -> Tensor:
    """A repository holds no prompts, so the expert writes the text that it is measured on."""
    model = adapter.model
    room = getattr(model.config, "max_position_embeddings", None) or TOKENS + len(start)
    prompts = torch.tensor([start] * ROWS)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return model.generate(
            prompts,
            attention_mask=torch.ones_like(prompts),
            route=model.config.expert_names[expert],
            max_new_tokens=min(TOKENS, room - len(start)),
            do_sample=True,
            eos_token_id=None,
        )


def measure_loss(adapter: Adapter, expert: int, start: list[int]) -> tuple[float, float]:
    """KL a token from the routed expert to the adapter, and to the centre without it, in fp32."""
    model, text = adapter.model, _own_text(adapter, expert, start)
    config, centre = model.config, Adapter(model)
    indices = {name: str(index) for index, name in enumerate(config.tensor_names)}

    def routed(name: str) -> Tensor:
        parts = model.experts.parts(((expert, 1.0),), indices.get(name, ""))
        return blended(centre.weight(name).float(), parts)

    def logits(read: Reader) -> Tensor:
        found = streamed_model(config.text_config, read, text.device)(text).logits.flatten(0, 1)
        for first, stop in config.unknown_tokens[expert]:
            found[:, first:stop] = -torch.inf
        return found

    teacher = logits(routed)
    adapted, bare = (divergence(teacher, logits(own.weight)) for own in (adapter, centre))
    return adapted / len(teacher), bare / len(teacher)
