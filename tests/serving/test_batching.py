"""Whatever shares its batch or its cache, an answer is what its stock fine-tune writes alone."""

import asyncio
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import speaking
import tiny
import torch
import transformers
from oracles import QUICK, close, load, slow, stock_members
from servers import BATCHES, PATIENCE, needs_batching

import mediator_hf
from mediator_hf.serving.api.requests import ChatBody, CompletionBody
from mediator_hf.serving.engines.transformers import paged
from mediator_hf.serving.engines.transformers.engine import TransformersEngine
from mediator_hf.serving.preparation import Preparer
from mediator_hf.serving.route_queue import RouteQueue

TOKENIZER = speaking.TOKENIZER
# Several pages of the cache.
SHARED = " ".join(tiny.prompts("math", 4))


@pytest.fixture(scope="module")
def model():
    return load(speaking.merged())


class Harness:
    """`steps` holds the lengths of the sequences in each packed forward pass."""

    def __init__(self, model, engine):
        self.preparer, self.engine = Preparer("merged", model, TOKENIZER), engine
        self.steps, self.ended, self.open = [], [], threading.Event()

    def note(self, module, args, kwargs):
        if (bounds := kwargs.get("cu_seq_lens_q")) is not None:
            assert self.open.wait(PATIENCE)
            self.steps.append(bounds.diff().tolist())

    def run(self, *bodies):
        """The tokens of each answer, or its error. All have arrived before the second step."""

        async def one(index, generation):
            tokens = [token async for token in self.engine.generate(generation)]
            self.ended.append(index)
            return tokens

        async def together():
            generations = await asyncio.gather(*map(self.preparer.prepare, bodies))
            self.open.clear()
            tasks = [asyncio.ensure_future(one(*own)) for own in enumerate(generations)]
            await asyncio.sleep(0)
            self.open.set()
            return await asyncio.wait_for(asyncio.gather(*tasks, return_exceptions=True), PATIENCE)

        self.steps.clear()
        return asyncio.run(together())


@contextmanager
def harness(model, cache_tokens=2048):
    engine = TransformersEngine(model, TOKENIZER, cache_tokens)
    own = Harness(model, engine)
    try:
        with engine.backbone.model.register_forward_pre_hook(own.note, with_kwargs=True):
            yield own
    finally:
        engine.close()


def completion(expert, prompt, length=8, **settings):
    config = json.dumps({"min_new_tokens": length, "seed": 0} | settings)
    return CompletionBody(model=expert, prompt=prompt, max_tokens=length, generation_config=config)


def alone(stock, prompt, length=8, **settings):
    stock = speaking.stock(stock) if isinstance(stock, str) else stock
    torch.manual_seed(0)
    inputs, lengths = speaking.encoded(prompt), {"min_new_tokens": length, "max_new_tokens": length}
    return stock.generate(**inputs, **lengths, **settings)[0, -length:].tolist()


@needs_batching
@pytest.mark.parametrize("family", ["llama", slow("gemma")])
def test_different_routes_share_a_step(family):
    chats = [(name, speaking.chat(name, turns)) for name in speaking.SYSTEMS for turns in (1, 3)]
    with harness(load(speaking.merged(family))) as server:
        answers = server.run(*(ChatBody(messages=own, max_tokens=8, seed=0) for _, own in chats))
    assert max(map(len, server.steps)) == len(chats)
    for (name, messages), answer in zip(chats, answers, strict=True):
        assert answer == speaking.own_answer(name, messages, family=family)


@needs_batching
def test_a_cached_prefix_serves_its_own_route_only(model, monkeypatch):
    whole = len(TOKENIZER.encode(SHARED))
    with harness(model) as server:
        for name, read in (("math", whole), ("code", whole), ("math", whole % 32), ("qa", whole)):
            assert server.run(completion(name, SHARED)) == [alone(name, SHARED)]
            assert server.steps[0] == [read]
    monkeypatch.setattr(paged, "salted", lambda tokens, route: tokens)
    with harness(model) as server:
        server.run(completion("math", SHARED))
        assert server.run(completion("code", SHARED)) != [alone("code", SHARED)]


@needs_batching
def test_a_long_prompt_does_not_hold_up_a_short_one(model):
    long = ["x" * 500, "y" * 500, "z" * 500]
    with harness(model) as server:
        answers = server.run(*(completion("math", own, 1) for own in (*long, "12")))
    assert server.ended[0] == 3
    assert answers == [alone("math", own, 1) for own in (*long, "12")]


@needs_batching
def test_a_small_cache_changes_no_answer(model):
    """Sequences are evicted and read again, and the longest leave the batch as they grow."""
    cases = [(name, tiny.prompts(name)[0][:20], 30) for name in speaking.MEMBERS]
    cases += [("chat", SHARED[:40], 50), ("code", SHARED, 8)]
    with harness(model, 128) as server:
        assert server.run(*(completion(*case) for case in cases)) == [alone(*c) for c in cases]
    assert sum(length > 1 for step in server.steps for length in step) > len(cases)


@needs_batching
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_a_step_leaves_the_model_as_other_threads_need_it(attention):
    model, seen = load(speaking.merged(), attn_implementation=attention), []
    inputs = speaking.encoded(SHARED)

    def look(*_):
        if threading.current_thread().name == "batch":
            with ThreadPoolExecutor(1) as thread:
                seen.append(thread.submit(model, **inputs, route="qa").result().logits)

    with harness(model) as server, model.get_input_embeddings().register_forward_hook(look):
        assert server.run(completion("math", SHARED, 2)) == [alone("math", SHARED, 2)]
    close(seen[0], speaking.stock("qa")(**inputs).logits)


@needs_batching
def test_a_failure_stays_with_its_request(model):
    (poison,) = TOKENIZER.encode("~")

    def fail(module, args):
        if (args[0] == poison).sum() > 2:
            raise RuntimeError("poisoned")

    hopeless = completion("qa", "aei", do_sample=True, suppress_tokens=list(range(320)))
    with harness(model) as server, model.get_input_embeddings().register_forward_pre_hook(fail):
        good, bad = server.run(completion("chat", SHARED), hopeless)
        assert good == alone("chat", SHARED) and "no token to draw" in str(bad)
        good, bad = server.run(completion("chat", "ABC"), completion("math", SHARED + "~~~"))
        assert good == alone("chat", "ABC") and "poisoned" in str(bad)
        # The batch goes on, and has kept no page of the failed step.
        assert server.run(completion("math", SHARED)) == [alone("math", SHARED)]
        assert server.steps[0] == [len(TOKENIZER.encode(SHARED))]


def test_seeds_are_kept_apart_without_a_batch(model):
    prompts = tiny.prompts("chat", 4)
    with harness(model, 0) as server:
        assert "not batched" in server.engine.summary
        answers = server.run(*(completion("chat", own) for own in prompts))
    assert answers == [alone("chat", own) for own in prompts]


SIZES = {"vocab_size": 320, "eos_token_id": 0, "bos_token_id": 0, "initializer_range": 0.1}
# Not every version of transformers can batch these.
OLDER = {
    "gptj": transformers.GPTJConfig(**SIZES, n_embd=64, n_layer=2, n_head=4, rotary_dim=8),
    "bloom": transformers.BloomConfig(**SIZES, hidden_size=64, n_layer=2, n_head=4),
    "falcon": transformers.FalconConfig(
        **SIZES, hidden_size=64, num_hidden_layers=2, num_attention_heads=4
    ),
}


@pytest.mark.parametrize("family", ["bloom", *map(slow, ["gptj", "falcon", *tiny.FAMILIES])])
def test_every_family_is_served(family, tmp_path, monkeypatch):
    monkeypatch.setattr(tiny, "FAMILIES", tiny.FAMILIES | OLDER)
    pool, out = tiny.make_pool(tmp_path, family, ("math", "code")), tmp_path / "merged"
    mediator_hf.merge(base=pool.base, experts=pool.experts, recipe="lossless", out=out, **QUICK)
    cases = [("math", SHARED), ("code", SHARED), ("base", "12")]
    with harness(load(out)) as server:
        answers = server.run(*(completion(*case) for case in cases))
    assert answers == [alone(stock_members(pool)[name], prompt) for name, prompt in cases]
    assert server.steps or family in OLDER or not BATCHES, server.engine.summary


@needs_batching
def test_a_sliding_window_is_kept_in_a_batch():
    stock, prompts = tiny.base_model("mistral", sliding_window=16), [SHARED, "12", SHARED[:14]]
    expected = [alone(stock, own) for own in prompts]
    with harness(stock) as server:
        assert server.run(*(completion("merged", own) for own in prompts)) == expected
    assert [1, 1, 1] in server.steps


@needs_batching
def test_a_model_that_ignores_the_packing_is_not_batched():
    stock = tiny.base_model()
    with harness(stock) as server:
        assert server.run(completion("merged", SHARED)) == [alone(stock, SHARED)]
        assert server.steps

    def forget_positions(module, args, kwargs):
        return args, kwargs | {"position_ids": None}

    stock.model.register_forward_pre_hook(forget_positions, with_kwargs=True)
    with harness(stock) as server:
        assert "not batched" in server.engine.summary


def test_waiting_prompts_are_routed_together_and_fail_apart(model):
    sizes = []

    def route(ids, mask):
        sizes.append(len(ids))
        if (mask.sum(1) == 1).any():
            raise RuntimeError("too short")
        return model.route(ids, mask)

    async def together(prompts):
        queue = RouteQueue(route)
        return await asyncio.gather(*map(queue.route, prompts), return_exceptions=True)

    prompts = [speaking.asked(speaking.chat(n))["input_ids"][0].tolist() for n in speaking.SYSTEMS]
    assert [own.leaders[0] for own in asyncio.run(together(prompts))] == list(speaking.SYSTEMS)
    assert sizes == [4]
    bad, good = asyncio.run(together([[70], prompts[1]]))
    assert (str(bad), good.leaders) == ("too short", ["code"])
