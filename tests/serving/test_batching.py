"""Whatever shares its batch or its cache, an answer is what its stock fine-tune writes alone."""

import asyncio
import copy
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace

import pytest
import speaking
import tiny
import torch
import transformers
from oracles import QUICK, close, load, slow, stock_experts
from servers import BATCHES, PATIENCE, needs_batching

import mediator_hf
from mediator_hf.runtime.conversations import Prompt
from mediator_hf.runtime.routes import Route, resolve_route
from mediator_hf.serving.api.requests import ChatBody, CompletionBody
from mediator_hf.serving.engines.transformers import paged
from mediator_hf.serving.engines.transformers.engine import TransformersEngine
from mediator_hf.serving.preparation import Preparer
from mediator_hf.serving.route_queue import RouteQueue

TOKENIZER = speaking.TOKENIZER
# Several pages of the cache.
SHARED = " ".join(tiny.prompts("math", 4))


class Harness:
    """`steps` holds the lengths of the sequences in each packed forward pass."""

    def __init__(self, model, engine):
        self.preparer, self.engine = Preparer("merged", model, TOKENIZER), engine
        self.steps, self.ended, self.open = [], [], threading.Event()

    def note(self, module, args, kwargs):
        if (bounds := kwargs.get("cu_seq_lens_q")) is not None:
            assert self.open.wait(PATIENCE)
            self.steps.append(bounds.diff().tolist())

    def run(self, *bodies, route=None):
        """Return each answer's tokens, or its error. All have arrived before the second step.

        A `route`, which no request could ask for, takes the place of the first body's.
        """

        async def one(index, generation):
            tokens = [token async for token in self.engine.generate(generation)]
            self.ended.append(index)
            return tokens

        async def together():
            generations = await asyncio.gather(*map(self.preparer.prepare, bodies))
            if route is not None:
                generations[0] = replace(generations[0], route=route)
            self.open.clear()
            tasks = [asyncio.ensure_future(one(*pair)) for pair in enumerate(generations)]
            await asyncio.sleep(0)
            self.open.set()
            return await asyncio.wait_for(asyncio.gather(*tasks, return_exceptions=True), PATIENCE)

        self.steps.clear()
        return asyncio.run(together())


@contextmanager
def harness(model, cache_tokens=2048):
    engine = TransformersEngine(model, TOKENIZER, cache_tokens)
    server = Harness(model, engine)
    try:
        with engine.backbone.model.register_forward_pre_hook(server.note, with_kwargs=True):
            yield server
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
        answers = server.run(*(ChatBody(messages=chat, max_tokens=8, seed=0) for _, chat in chats))
    assert max(map(len, server.steps)) == len(chats)
    for (name, messages), answer in zip(chats, answers, strict=True):
        assert answer == speaking.expert_answer(name, messages, family=family)


@needs_batching
def test_a_cached_prefix_serves_its_own_route_only(model, monkeypatch):
    whole = len(TOKENIZER.encode(SHARED))
    with harness(model) as server:
        for name, read in (("math", whole), ("code", whole), ("math", whole % 32), ("qa", whole)):
            assert server.run(completion(name, SHARED)) == [alone(name, SHARED)]
            assert server.steps[0] == [read]
    monkeypatch.setattr(paged, "salted", lambda tokens, key: tokens)
    with harness(model) as server:
        server.run(completion("math", SHARED))
        assert server.run(completion("code", SHARED)) != [alone("code", SHARED)]


@needs_batching
def test_a_cached_prefix_is_known_by_its_experts_content_and_coefficients(model, monkeypatch):
    whole, body = len(TOKENIZER.encode(SHARED)), completion("base", SHARED, 2)
    math, records = resolve_route("math", model.config, 1), model.config.experts

    def tokens_read(route=math, **changes):
        """Count the tokens that miss the cache, once math's record has these changes."""
        with monkeypatch.context() as patch:
            patch.setattr(model.config, "experts", [replace(records[0], **changes), *records[1:]])
            server.run(body, route=route)
        return server.steps[0][0]

    with harness(model) as server:
        assert [tokens_read(), tokens_read()] == [whole, whole % 32]
        assert tokens_read(name="renamed") == whole % 32
        assert tokens_read(replace(math, lead_experts=[1])) == whole % 32
        assert tokens_read(id="0123456789abcdef") == whole
        assert tokens_read(replace(math, coefficients=math.coefficients / 2)) == whole


@pytest.mark.parametrize("cache_tokens", [2048, 0], ids=["batched", "alone"])
def test_coefficients_may_differ_by_layer_and_have_any_sum(model, cache_tokens):
    names = model.config.expert_names
    coefficients = torch.zeros(1, 4, len(names))
    coefficients[0, 0, names.index("math")] = 1.5
    coefficients[0, 2, names.index("qa")] = -1
    route = Route(names, coefficients, [names.index("base")])
    stock, base = copy.deepcopy(speaking.stock("base")), speaking.stock("base").state_dict()
    for name, weight in stock.state_dict().items():
        for layer, expert, scale in ((0, "math", 1.5), (2, "qa", -1)):
            if f".layers.{layer}." in name:
                weight += scale * (speaking.stock(expert).get_parameter(name).detach() - base[name])
    # The mean over the layers must be another route to the cache.
    mean = replace(route, coefficients=route.weights)
    with harness(model, cache_tokens) as server:
        [averaged] = server.run(completion("base", SHARED), route=mean)
        answers = server.run(completion("base", SHARED), completion("code", SHARED), route=route)
    assert answers == [alone(stock, SHARED), alone("code", SHARED)]
    assert averaged != answers[0]


@needs_batching
def test_a_long_prompt_does_not_hold_up_a_short_one(model):
    long = ["x" * 500, "y" * 500, "z" * 500]
    with harness(model) as server:
        answers = server.run(*(completion("math", prompt, 1) for prompt in (*long, "12")))
    assert server.ended[0] == 3
    assert answers == [alone("math", prompt, 1) for prompt in (*long, "12")]


@needs_batching
def test_a_small_cache_changes_no_answer(model):
    """Sequences are evicted and read again, and the longest leave the batch as they grow."""
    cases = [(name, tiny.prompts(name)[0][:20], 30) for name in speaking.EXPERTS]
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
        answers = server.run(*(completion("chat", prompt) for prompt in prompts))
    assert answers == [alone("chat", prompt) for prompt in prompts]


SIZES = {"vocab_size": 320, "eos_token_id": 0, "bos_token_id": 0, "initializer_range": 0.1}
# The manual says that these two are served without a batch.
UNBATCHED = ("bloom", "falcon")
OLDER = {
    "gptj": transformers.GPTJConfig(**SIZES, n_embd=64, n_layer=2, n_head=4, rotary_dim=8),
    "bloom": transformers.BloomConfig(**SIZES, hidden_size=64, n_layer=2, n_head=4),
    "falcon": transformers.FalconConfig(
        **SIZES, hidden_size=64, num_hidden_layers=2, num_attention_heads=4
    ),
}


@pytest.mark.usefixtures("no_self_check")
@pytest.mark.parametrize("family", ["bloom", *map(slow, ["gptj", "falcon", *tiny.FAMILIES])])
def test_every_family_is_served(family, tmp_path, monkeypatch):
    monkeypatch.setattr(tiny, "FAMILIES", tiny.FAMILIES | OLDER)
    pool, out = tiny.make_pool(tmp_path, family, ("math", "code")), tmp_path / "merged"
    mediator_hf.merge(base=pool.base, experts=pool.experts, recipe="lossless", out=out, **QUICK)
    cases = [("math", SHARED), ("code", SHARED), ("base", "12")]
    with harness(load(out)) as server:
        answers = server.run(*(completion(*case) for case in cases))
    assert answers == [alone(stock_experts(pool)[name], prompt) for name, prompt in cases]
    batched = BATCHES and family not in UNBATCHED
    assert bool(server.steps) == batched, server.engine.summary
    assert server.engine.summary.startswith("Requests are batched") == batched


@needs_batching
@pytest.mark.usefixtures("no_self_check")
def test_a_sliding_window_is_kept_in_a_batch(tmp_path):
    base, prompts = tiny.base_model("mistral", sliding_window=16), [SHARED, "12", SHARED[:14]]
    expert, out = tiny.fine_tuned(base, "math"), tmp_path / "merged"
    experts = {"math": tiny.save(expert, tmp_path / "math")}
    mediator_hf.merge(
        base=tiny.save(base, tmp_path / "base"), experts=experts, recipe="lossless", out=out
    )
    expected = [alone(expert, prompt) for prompt in prompts]
    with harness(load(out)) as server:
        assert server.run(*(completion("math", prompt) for prompt in prompts)) == expected
    assert [1, 1, 1] in server.steps


@needs_batching
def test_a_model_that_ignores_the_packing_is_not_batched(model):
    with harness(model) as server:
        assert server.run(completion("math", SHARED)) == [alone("math", SHARED)]
        assert server.steps

    def forget_positions(module, args, kwargs):
        # A plain pass gives no positions, so only a packed one changes.
        if (positions := kwargs.get("position_ids")) is not None:
            kwargs["position_ids"] = torch.zeros_like(positions)
        return args, kwargs

    decoder = model.backbone.model
    with (
        decoder.register_forward_pre_hook(forget_positions, with_kwargs=True),
        harness(model) as server,
    ):
        assert "not batched, because the model computes other scores" in server.engine.summary


def test_waiting_prompts_are_routed_together_and_fail_apart(model):
    sizes = []

    def route(prompts):
        sizes.append(len(prompts))
        if any(len(prompt.ids) == 1 for prompt in prompts):
            raise RuntimeError("too short")
        return model.route_prompts(prompts)

    async def together(prompts):
        queue = RouteQueue(route)
        return await asyncio.gather(*map(queue.route, prompts), return_exceptions=True)

    chats = [speaking.chat(name) for name in speaking.SYSTEMS]
    prompts = [Prompt(speaking.asked(chat)["input_ids"][0].tolist(), chat) for chat in chats]
    assert [found.leaders[0] for found in asyncio.run(together(prompts))] == list(speaking.SYSTEMS)
    assert sizes == [4]
    bad, good = asyncio.run(together([Prompt([70]), prompts[1]]))
    assert (str(bad), good.leaders) == ("too short", ["code"])
