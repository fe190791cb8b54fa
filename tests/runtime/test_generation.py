"""Every way of generating, against stock models and against each row's solo run."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import tiny
import torch
from oracles import (
    GREEDY,
    MIXED,
    NAMES,
    PROMPTS,
    batch,
    blend,
    close,
    ids,
    load,
    shares,
    stock_experts,
)
from speaking import with_ends
from transformers import (
    DynamicCache,
    GenerationConfig,
    LogitsProcessorList,
    StaticCache,
    SuppressTokensLogitsProcessor,
    TextIteratorStreamer,
    pipeline,
)

from mediator_hf import OptionError, RouteError, merge

# The one name for the cache that every supported version of transformers takes.
pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")

PAD = 1
MODES = {
    "greedy": {},
    "beams": {"num_beams": 3},
    "beams with several results": {"num_beams": 3, "num_return_sequences": 2},
    "static cache": {"cache_implementation": "static"},
    "no cache": {"use_cache": False},
    "chunked prefill": {"prefill_chunk_size": 4},
}
SOLO_MODES = MODES | {
    "sampling": {"do_sample": True, "top_k": 20, "temperature": 0.7, "num_return_sequences": 3},
    "guidance": {"guidance_scale": 2.0},
    "guidance with a negative prompt": {"guidance_scale": 2.0, "negative_prompt_ids": ids("(){}")},
    "prompt lookup": {"prompt_lookup_num_tokens": 2},
}


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture(scope="module")
def experts(tiny_pool):
    return stock_experts(tiny_pool("llama"))


@pytest.fixture
def model(lossless_model):
    return lossless_model


def answers(model, inputs, **options):
    torch.manual_seed(0)
    new = model.generate(**inputs, **GREEDY | options)[:, inputs["input_ids"].shape[1] :]
    return [[token for token in row if token != PAD] for row in new.tolist()]


def routed_stock(model, experts, prompt):
    return blend(experts, shares(model.route(ids(prompt))))


def test_the_experts_answer_differently(experts, paper_model):
    """Otherwise the comparisons below would prove nothing."""
    for prompt in PROMPTS:
        assert len({str(answers(stock, batch([prompt]))) for stock in experts.values()}) == 4
    assert len({str(answers(paper_model, batch(), route=name)) for name in experts}) == 4


@pytest.mark.parametrize("mode", SOLO_MODES)
def test_a_routed_prompt_generates_as_its_stock_blend(model, experts, mode):
    inputs, stock = batch(PROMPTS[:1]), routed_stock(model, experts, PROMPTS[0])
    assert answers(model, inputs, **SOLO_MODES[mode]) == answers(stock, inputs, **SOLO_MODES[mode])


@pytest.mark.parametrize("mode", MODES)
def test_a_mixed_batch_generates_as_its_stock_blends(model, experts, mode):
    expected = [
        answer
        for prompt, route in zip(PROMPTS, MIXED, strict=True)
        for answer in answers(blend(experts, route), batch([prompt]), **MODES[mode])
    ]
    assert answers(model, batch(), route=MIXED, **MODES[mode]) == expected


def test_sampled_sequences_keep_their_prompts_route(model, experts):
    drawn = answers(model, batch(), route=MIXED, do_sample=True, top_k=1, num_return_sequences=2)
    assert drawn[::2] == drawn[1::2] == answers(model, batch(), route=MIXED)


def test_assisted_generation_in_either_role(model, experts):
    inputs, stock = batch(PROMPTS[:1]), routed_stock(model, experts, PROMPTS[0])
    for assistant in (experts["qa"], model):
        assert answers(model, inputs, assistant_model=assistant) == answers(stock, inputs)
    assert answers(experts["qa"], inputs, assistant_model=model) == answers(experts["qa"], inputs)


def test_a_streamer_fed_from_another_thread(model):
    inputs, tokenizer = batch(PROMPTS[:1]), tiny.tokenizer()
    streamer = TextIteratorStreamer(tokenizer, skip_prompt=True, timeout=60)
    with ThreadPoolExecutor(1) as pool:
        (answer,) = pool.submit(answers, model, inputs, streamer=streamer).result()
    assert "".join(streamer) == tokenizer.decode(answer)
    assert [answer] == answers(model, inputs)


def test_positional_arguments_and_a_generation_config(model, experts):
    prompt, config = ids(PROMPTS[0]), GenerationConfig(max_new_tokens=5, num_beams=2)
    before = config.to_dict()
    processors = LogitsProcessorList([SuppressTokensLogitsProcessor(range(200))])
    expected = experts["qa"].generate(prompt, config, processors)
    assert torch.equal(model.generate(prompt, config, processors, route="qa"), expected)
    named = {"generation_config": config, "logits_processor": processors}
    assert torch.equal(model.generate(inputs=prompt, route="qa", **named), expected)
    assert config.to_dict() == before


def test_embeddings_need_a_route(model, experts):
    embeds = {"inputs_embeds": experts["qa"].get_input_embeddings()(ids(PROMPTS[0]))}
    expected = experts["qa"].generate(**embeds, **GREEDY)
    assert torch.equal(model.generate(**embeds, route="qa", **GREEDY), expected)
    for call in (model, model.generate):
        with pytest.raises(RouteError, match="inputs_embeds cannot be routed"):
            call(**embeds)


def test_continuous_batching_is_refused(model):
    with pytest.raises(OptionError, match="Continuous batching"):
        model.generate(ids("a"), cache_implementation="paged")
    with pytest.raises(OptionError, match="Continuous batching"):
        model.generate_batch([[5, 6]])


def filled(model, route=MIXED, **options):
    """Three prompts of equal length, and the cache that they fill."""
    prompts = torch.cat([ids(prompt)[:, :8] for prompt in PROMPTS])
    cache = DynamicCache(config=model.config)
    model(prompts, past_key_values=cache, route=route, **options)
    return prompts, cache


def assert_continues(model, experts, cache, prompts, routes):
    token = torch.full((len(prompts), 1), 9)
    logits = model(token, past_key_values=cache).logits[:, -1]
    for row, (text, route) in enumerate(zip(torch.cat([prompts, token], 1), routes, strict=True)):
        close(logits[row], blend(experts, route)(text[None]).logits[0, -1])


def test_a_hand_written_loop_routes_once(paper_model):
    inputs, cache, answer = batch(), None, []
    tokens, mask = inputs["input_ids"], inputs["attention_mask"]
    for _ in range(6):
        positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -tokens.shape[1] :]
        output = paper_model(tokens, mask, positions, past_key_values=cache, use_cache=True)
        tokens, cache = output.logits[:, -1:].argmax(-1), output.past_key_values
        mask = torch.cat([mask, torch.ones_like(tokens)], 1)
        answer.append(tokens)
    assert torch.cat(answer, 1).tolist() == answers(paper_model, inputs)


def test_generate_continues_on_the_route_of_its_cache(model, experts):
    first = model.generate(ids(PROMPTS[0]), route="qa", return_dict_in_generate=True, **GREEDY)
    text = torch.cat([first.sequences, ids(PROMPTS[1])], 1)
    second = model.generate(text, past_key_values=first.past_key_values, **GREEDY)
    assert torch.equal(second, experts["qa"].generate(text, **GREEDY))


def test_a_reset_cache_is_routed_afresh(model):
    cache = StaticCache(config=model.config, max_cache_len=64)
    answers(model, batch(), past_key_values=cache, route=MIXED)
    cache.reset()
    assert answers(model, batch(), past_key_values=cache) == answers(model, batch())


@pytest.mark.parametrize(
    ("method", "argument", "rows"),
    [
        ("reorder_cache", torch.tensor([2, 0, 0]), [2, 0, 0]),
        ("batch_select_indices", torch.tensor([1]), [1]),
        ("batch_select_indices", torch.tensor([True, False, True]), [0, 2]),
        ("batch_repeat_interleave", 2, [0, 0, 1, 1, 2, 2]),
    ],
)
@pytest.mark.parametrize("routes", [MIXED, ["qa"] * 3], ids=["mixed", "uniform"])
def test_routes_follow_the_rows_of_a_cache(model, experts, routes, method, argument, rows):
    prompts, original = filled(model, routes)
    for cache in (copy.deepcopy(original), pickle.loads(pickle.dumps(original)), original):
        getattr(cache, method)(argument)
        assert_continues(model, experts, cache, prompts[rows], [routes[row] for row in rows])


def test_beams_continue_from_a_mixed_cache(model):
    prompts, cache = filled(model)
    cache.batch_repeat_interleave(2)
    inputs = {"input_ids": torch.cat([prompts, torch.full((3, 1), 9)], 1)}
    inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
    expected = answers(model, inputs, route=MIXED, num_beams=2)
    assert answers(model, inputs, past_key_values=cache, num_beams=2) == expected


def test_the_cache_of_a_beam_search_does_not_pass_for_its_best_beam(model):
    search = {"num_beams": 3, "max_new_tokens": 5, "route": "qa", "eos_token_id": None}
    search |= {"return_dict_in_generate": True, "output_scores": True}
    prompts = torch.randint(5, 300, (6, 9), generator=torch.Generator().manual_seed(0))
    first = model.generate(prompts, **search)
    found = model.generate(first.sequences, past_key_values=first.past_key_values, **search)
    close(found.sequences_scores, model.generate(first.sequences, **search).sequences_scores)


def test_a_cache_of_unknown_route_is_refused(model, experts):
    prompts, cache = filled(model)
    for layer in cache.layers:
        layer.batch_select_indices(torch.tensor([1]))
    with pytest.raises(RouteError, match="filled with 3 routes"):
        model(prompts[:1, :1], past_key_values=cache)
    with pytest.raises(RouteError, match="not filled by this Mediator model"):
        model(prompts[:, :1], past_key_values=experts["qa"](prompts).past_key_values)


@pytest.mark.parametrize("options", [{}, {"min_new_tokens": 4}, {"num_beams": 2}], ids=str)
def test_each_row_stops_at_its_own_experts_end_token(tiny_merge, experts, tmp_path, options):
    search = {name: value for name, value in options.items() if name == "num_beams"}
    free = [
        answers(experts[n], batch([p]), **search)[0] for n, p in zip(NAMES, PROMPTS, strict=True)
    ]
    # The last row passes through the first row's end token, and has none of its own in reach.
    ends = [[free[0][1], free[2][0]], [free[1][3]], [2], [0]]
    defaults = {"eos_token_id": sorted(set().union(*ends)), "pad_token_id": PAD}
    folder = with_ends(tiny_merge("lossless"), tmp_path / "ends", ends, pad_token_id=PAD)
    expected = [
        answers(experts[name], batch([prompt]), eos_token_id=end_tokens, **options)[0]
        for name, prompt, end_tokens in zip(NAMES, PROMPTS, ends, strict=False)
    ]
    model = load(folder)
    assert answers(model, batch(), route=NAMES, **options) == expected
    # A server repeats the model's own end tokens as an argument.
    assert answers(model, batch(), route=NAMES, **defaults, **options) == expected
    assert answers(model, batch(), route=NAMES, eos_token_id=0, **search) == free


def test_rows_stop_at_their_own_end_token_when_an_expert_is_the_fallback(experts, tmp_path):
    inputs, paths = batch(PROMPTS[:1]), {}
    (answer,) = answers(experts["math"], inputs)
    for name, end in (("base", 0), ("math", answer[1]), ("code", answer[0])):
        stock = copy.deepcopy(experts[name])
        stock.generation_config.eos_token_id = end
        paths[name] = tiny.save(stock, tmp_path / name)
    out = tmp_path / "merged"
    merge(base=paths.pop("base"), experts=paths, recipe="lossless", fallback="code", out=out)
    assert answers(load(out), inputs, route="math") == [answer[:2]]


def test_pipeline_with_strings_batches_and_chats(tiny_merge, experts):
    generator = pipeline("text-generation", str(tiny_merge("lossless")))
    tokenizer, options = generator.tokenizer, GREEDY | {"return_full_text": False}
    tokenizer.padding_side = "left"

    def expected(text, route=None):
        stock = blend(experts, route) if route else routed_stock(generator.model, experts, text)
        reference = pipeline("text-generation", stock, tokenizer=tokenizer)
        return reference(text, **options)

    assert generator(PROMPTS[0], **options) == expected(PROMPTS[0])
    assert generator(PROMPTS[0], route="qa", **options) == expected(PROMPTS[0], "qa")
    assert generator(PROMPTS, batch_size=2, **options) == list(map(expected, PROMPTS))
    chats = [[{"role": "user", "content": prompt}] for prompt in PROMPTS]
    texts = tokenizer.apply_chat_template(chats, tokenize=False, add_generation_prompt=True)
    assert generator(chats, batch_size=3, **options) == list(map(expected, texts))


@pytest.mark.parametrize("recipe", ["lossless", "paper"])
@pytest.mark.parametrize("fold_cache", [0, 1])
def test_threads_get_their_solo_results_and_change_no_weight(tiny_merge, recipe, fold_cache):
    model = load(tiny_merge(recipe), fold_cache=fold_cache)
    before = copy.deepcopy(model.state_dict())

    def run(call):
        inputs, route = call
        scored = {"output_logits": True, "return_dict_in_generate": True}
        return torch.stack(model.generate(**inputs, route=route, **GREEDY, **scored).logits)

    calls = [(batch([prompt]), route) for prompt in PROMPTS for route in (None, "math", "code")]
    calls += [(batch(), None), (batch(), MIXED)]
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(run, calls * 2))
    assert all(map(torch.equal, together, list(map(run, calls)) * 2))
    assert all(torch.equal(value, before[key]) for key, value in model.state_dict().items())


def test_a_failed_call_leaves_no_route_behind(model, experts):
    with pytest.raises(IndexError):
        model(torch.tensor([[10_000]]), route="math")
    assert torch.equal(model.backbone(**batch()).logits, experts["base"](**batch()).logits)


def test_with_labels_only_the_masked_prompt_is_routed_on(paper_model):
    prompt, answer = ids(PROMPTS[0]), ids(" ".join(tiny.prompts("code", 6)))
    text = torch.cat([prompt, answer], 1)
    labels = torch.cat([torch.full_like(prompt, -100), answer], 1)
    routes = paper_model.route(prompt), paper_model.route(text)
    assert routes[0].leaders == ["math"] != routes[1].leaders
    expected = paper_model(text, labels=labels, route=routes[0]).loss
    close(paper_model(text, labels=labels).loss, expected, 1e-6)


def test_loss_hidden_states_and_tuples_are_the_stock_ones(model, experts):
    inputs = batch(side="right") | {"labels": batch(side="right")["input_ids"]}
    output = model(**inputs, route="code", output_hidden_states=True)
    expected = experts["code"](**inputs, output_hidden_states=True)
    close((output.loss, *output.hidden_states), (expected.loss, *expected.hidden_states))
    close(model(**inputs, route="code", return_dict=False)[:2], (expected.loss, expected.logits))
    close(model(**batch(), route="code", logits_to_keep=2).logits.shape[1], 2)
