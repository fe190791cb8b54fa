"""Write greedy answers in a batch that each leaves as it ends, so that one long answer is cheap."""

from collections.abc import Sequence
from typing import Any

import torch
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from mediator_hf.heap import release_memory
from mediator_hf.repository.model import MediatorForCausalLM
from mediator_hf.runtime.kv_cache import cache_in
from mediator_hf.runtime.routes import Route
from mediator_hf.scoring.answers import GREEDY, answer_text
from mediator_hf.scoring.tasks import Item

# Rows that have ended leave the batch after this many tokens.
ROUND_TOKENS = 8


@torch.no_grad()
def greedy_answers(
    model: MediatorForCausalLM,
    route: Route,
    items: Sequence[Item],
    prompts: Sequence[list[int]],
    end_tokens: list[int],
    most_tokens: int,
) -> list[str]:
    """Return the answers to `prompts` that are in their lead experts' forms already."""
    tokenizer, width = model.conversation_reader().tokenizer, max(map(len, prompts))
    ids = torch.tensor([[0] * (width - len(row)) + row for row in prompts], device=model.device)
    mask = ids.new_tensor([[0] * (width - len(row)) + [1] * len(row) for row in prompts])
    ending = {"eos_token_id": end_tokens or None, "pad_token_id": next(iter(end_tokens), 0)}
    answers, rows = [""] * len(prompts), list(range(len(prompts)))
    # This holds the cache, under the name that this version of transformers gives it.
    carried: dict[str, Any] = {}
    round_tokens, model_bytes = ROUND_TOKENS, model.backbone.get_memory_footprint()
    while rows and (room := width + most_tokens - ids.shape[1]) > 0:
        with model.running(model.route_context(route.select(rows), generating=True)):
            output = model.backbone.generate(
                input_ids=ids,
                attention_mask=mask,
                max_new_tokens=min(room, round_tokens),
                return_dict_in_generate=True,
                disable_compile=True,
                **GREEDY | ending | carried,
            )
        # A growing cache never fits the gaps that it leaves, which would soon outweigh it.
        release_memory(model_bytes)
        going = []
        for place, written in enumerate(output.sequences[:, width:].tolist()):
            row = rows[place]
            end = next((at for at, token in enumerate(written) if token in end_tokens), None)
            answers[row], is_cut = answer_text(tokenizer, items[row], prompts[row], written[:end])
            if end is None and not is_cut:
                going.append(place)
        rows, ids, cache = [rows[at] for at in going], output.sequences[going], cache_in(output)
        mask = torch.nn.functional.pad(mask[going], (0, ids.shape[1] - mask.shape[1]), value=1)
        kinds = {type(layer) for layer in getattr(cache, "layers", ())}
        if kinds and kinds <= {DynamicLayer, DynamicSlidingWindowLayer}:
            cache.batch_select_indices(ids.new_tensor(going))
            carried = {name: value for name, value in output.items() if value is cache}
        else:
            # A recurrent state cannot lose rows, so the others start again and run to their end.
            round_tokens = most_tokens
    return answers
