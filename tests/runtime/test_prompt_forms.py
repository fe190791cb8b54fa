"""An expert answers as it would to its own prompt, and the caller sees only the one it gave."""

import copy
import json
import shutil

import pytest
import speaking
import tiny
import torch
from oracles import QUICK, blend, close, edited, load
from speaking import (
    EXPERTS,
    LENGTH,
    SYSTEMS,
    TOKENIZER,
    answers,
    asked,
    chat,
    encoded,
    expert_answer,
    expert_answers,
    expert_prompt,
    stock,
)
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    DynamicCache,
    GenerationConfig,
    StaticCache,
    TextIteratorStreamer,
    pipeline,
)

import mediator_hf
from mediator_hf import OptionError, RouteError
from mediator_hf.runtime.routes import resolve_route

pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")

GREEDY = {"do_sample": False}


@pytest.fixture(scope="module")
def model():
    return load(speaking.merged())


@pytest.mark.parametrize("turns", [1, 3])
@pytest.mark.parametrize("name", SYSTEMS)
def test_a_chat_is_routed_and_put_into_its_experts_form(model, name, turns):
    messages = chat(name, turns)
    assert answers(model, asked(messages)) == expert_answers(name, messages)
    unformatted = answers(stock(name), asked(messages))
    assert (unformatted == expert_answers(name, messages)) == (name == "chat")


@pytest.mark.parametrize("source", ["math", "code", "base"])
@pytest.mark.parametrize("name", EXPERTS)
def test_a_forced_expert_gets_its_form_from_any_other(model, source, name):
    messages = chat("qa", 2)
    inputs = encoded(expert_prompt(source, messages))
    assert answers(model, inputs, route=name) == expert_answers(name, messages)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_beams": 3, "num_return_sequences": 2},
        {"min_new_tokens": 8, "cache_implementation": "static"},
        {"use_cache": False},
        {"return_dict_in_generate": True, "num_beams": 2},
    ],
    ids=str,
)
def test_each_row_of_a_padded_batch_gets_its_own_form(model, options):
    chats = {name: chat(name, 1 + index % 2) for index, name in enumerate(SYSTEMS)}
    options = options | GREEDY
    expected = [
        row for name, turns in chats.items() for row in expert_answers(name, turns, **options)
    ]
    assert answers(model, asked(*chats.values()), **options) == expected


def test_bare_text_stays_as_given_beside_a_chat_even_with_no_mask(model):
    inputs = encoded("1+2", expert_prompt("base", chat("math")))
    expected = answers(stock("math"), encoded("1+2")) + expert_answers("math", chat("math"))
    assert answers(model, inputs, route="math") == expected
    assert answers(model, {"input_ids": inputs["input_ids"]}, route="math") == expected


def test_reformatting_can_be_turned_off_and_never_touches_a_forward_pass(model):
    inputs, plain = asked(chat("math")), load(speaking.merged(), reformat_prompts=False)
    assert answers(plain, inputs) == answers(stock("math"), inputs)
    close(model(**inputs).logits, stock("math")(**inputs).logits)
    with pytest.raises(OptionError, match="reformat_prompts must be True or False"):
        load(speaking.merged(), reformat_prompts="no")


def test_a_model_without_forms_is_never_reformatted(tmp_path):
    def edit(config, tensors):
        # This is how a model of format 1 is opened.
        config["shared_sampling"] = {}
        for expert in config["experts"]:
            expert.update(prompt_form=None, sampling={})

    old = load(edited(speaking.merged(routed=False), tmp_path / "old", edit))
    inputs = asked(chat("code"))
    expected = answers(stock("code"), inputs, repetition_penalty=1.0)
    assert answers(old, inputs, route="code") == expected


def test_arguments_that_follow_the_callers_tokens_keep_the_prompt_as_given(model):
    inputs = asked(chat("math"))
    embeds = stock("math").get_input_embeddings()(inputs["input_ids"]).detach()
    for extra in ({"inputs_embeds": embeds}, {"position_ids": inputs["attention_mask"].cumsum(1)}):
        assert answers(model, inputs, **extra) == answers(stock("math"), inputs, **extra)


@pytest.mark.parametrize("name", ["math", "qa"], ids=["shorter", "longer"])
def test_lengths_count_from_the_callers_prompt(model, name):
    inputs, expected = asked(chat(name)), expert_answer(name, chat(name))
    width = inputs["input_ids"].shape[1]
    assert answers(model, inputs, max_length=width + 5) == [expected[:5]]
    config = GenerationConfig(max_length=width + 5)
    assert answers(model, inputs, generation_config=config) == [expected[:5]]
    ending = {"eos_token_id": expected[0]}
    assert answers(model, inputs, min_length=width, **ending) == [expected[:1]]
    longer = expert_answers(name, chat(name), min_new_tokens=1, **ending)
    assert answers(model, inputs, min_length=width + 1, **ending) == longer != [expected[:1]]


def test_a_longer_form_does_not_run_past_the_context():
    model, messages = load(speaking.merged("gpt2")), chat("qa")
    messages[-1]["content"] += "7" * (500 - asked(messages)["input_ids"].shape[1])
    room = 512 - len(TOKENIZER.encode(expert_prompt("qa", messages)))
    free = {"no_repeat_ngram_size": 0, "suppress_tokens": [0, 1]}
    expected = expert_answers("qa", messages, "gpt2", max_new_tokens=room, **free)
    assert 0 < room < 12
    for limit in ({"max_new_tokens": 12}, {"max_length": 512}):
        assert answers(model, asked(messages), **limit, **free) == expected
    messages[-1]["content"] += "7" * 10
    inputs, short = asked(messages), free | {"max_new_tokens": 2}
    assert answers(model, inputs, **short) == answers(stock("qa", "gpt2"), inputs, **short)


@pytest.mark.parametrize("beams", [1, 2])
def test_callbacks_are_shown_the_callers_prompt(model, beams):
    def run(generator, inputs):
        prompt = inputs["input_ids"][0]

        def written(ids):
            assert (ids[..., : len(prompt)] == prompt).all()
            return ids.shape[-1] - len(prompt)

        def stop(ids, scores):
            return torch.full((len(ids),), written(ids) == 5)

        callbacks = {
            "stopping_criteria": [stop],
            "logits_processor": [lambda ids, scores: scores.roll(written(ids), -1)],
            "prefix_allowed_tokens_fn": lambda row, ids: list(range(10 + written(ids), 300)),
        }
        return answers(generator, inputs, num_beams=beams, **callbacks)

    expected = run(stock("math"), encoded(expert_prompt("math", chat("math"))))
    assert run(model, asked(chat("math"))) == expected
    assert len(expected[0]) == 5


def test_streamers_stop_strings_and_logits(model):
    messages = chat("math")
    inputs, wrapped = asked(messages), encoded(expert_prompt("math", messages))
    expected, streamer = expert_answer("math", messages), TextIteratorStreamer(TOKENIZER)
    answers(model, inputs, streamer=streamer)
    assert "".join(streamer) == expert_prompt("base", messages) + TOKENIZER.decode(expected)
    word = next(text for token in expected if (text := TOKENIZER.decode(token)).isascii())
    stopping = {"stop_strings": word, "tokenizer": TOKENIZER}
    assert (
        answers(model, inputs, **stopping)
        == answers(stock("math"), wrapped, **stopping)
        != [expected]
    )
    scored = LENGTH | {"return_dict_in_generate": True, "output_logits": True}
    output = model.generate(**inputs, **scored)
    close(output.logits, stock("math").generate(**wrapped, **scored).logits)
    assert output["sequences"] is output.sequences is output[0]


def test_a_pipeline_stops_at_the_experts_own_end_token(tmp_path):
    messages = chat("math")
    folder, expected = speaking.with_end_tokens(speaking.merged(), tmp_path, "math", messages)
    (output,) = pipeline("text-generation", str(folder))(messages, **LENGTH)
    reply = output["generated_text"][-1]["content"]
    assert reply == TOKENIZER.decode(expected, skip_special_tokens=True)


def test_assisted_generation_in_either_role(model):
    inputs, expected = asked(chat("math")), expert_answers("math", chat("math"))
    for helper in ({"assistant_model": model}, {"prompt_lookup_num_tokens": 2}):
        assert answers(model, inputs, **helper) == expected
    assert answers(stock("base"), inputs, assistant_model=model) == answers(stock("base"), inputs)


def test_a_model_that_is_copied_saved_or_built_by_hand_still_reformats(model, tmp_path):
    model.save_pretrained(tmp_path)
    by_hand = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(tmp_path))
    by_hand.load_state_dict(model.state_dict())
    for copied in (copy.deepcopy(model), load(tmp_path), by_hand.eval()):
        assert answers(copied, asked(chat("math"))) == expert_answers("math", chat("math"))


@pytest.fixture
def widths(model):
    """How many tokens each forward pass of the backbone is given, but for the router's."""
    seen = []

    def record(module, args, kwargs):
        if kwargs["use_cache"]:
            seen.append(kwargs["input_ids"].shape[1])

    hook = model.backbone.register_forward_pre_hook(record, with_kwargs=True)
    yield seen
    hook.remove()


# Tokens that come back from their text, as a real model's mostly do.
DIGITS = {"prefix_allowed_tokens_fn": lambda *_: TOKENIZER.encode("0123456789")}


def follow_up(messages, answer, seed):
    reply = {"role": "assistant", "content": TOKENIZER.decode(answer)}
    return [*messages, reply, chat("math", seed=seed)[-1]]


@pytest.mark.parametrize("name", ["code", "chat"])
def test_a_chat_loop_reuses_its_cache(model, widths, name):
    cache, messages = DynamicCache(), chat(name)
    for turn in range(3):
        held, options = cache.get_seq_length(), DIGITS | GREEDY
        widths.clear()
        (answer,) = answers(model, asked(messages), past_key_values=cache, **options)
        assert answer == expert_answer(name, messages, **options)
        assert widths[0] == len(TOKENIZER.encode(expert_prompt(name, messages))) - held
        messages = follow_up(messages, answer, turn)


def test_a_greeted_chat_gets_its_form_with_a_cache_as_without(model):
    system, first = chat("math")
    more, options = chat("math", seed=8)[-1], DIGITS | GREEDY | {"max_new_tokens": 4}
    messages = [system, {"role": "assistant", "content": "Hello!"}, first, more]
    regular = [system, first | {"content": f"{first['content']}\n\n{more['content']}"}]
    cache = DynamicCache()
    for turn in range(3):
        (answer,) = answers(model, asked(messages), past_key_values=cache, **options)
        assert answer == expert_answer("math", regular, **options)
        assert [answer] == answers(model, asked(messages), **options)
        messages, regular = (follow_up(turns, answer, turn) for turns in (messages, regular))
        if turn == 1:
            messages.insert(-1, {"role": "system", "content": "Be quick."})
            regular[0] = system | {"content": system["content"] + "\n\nBe quick."}


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("family", ["llama", "gemma"])
def test_each_new_turn_is_routed_again(monkeypatch, family, static):
    model, messages = load(speaking.merged(family)), chat("math")
    cache = StaticCache(model.config, 512) if static else DynamicCache(config=model.config)
    # The same tokens on another route, other tokens on the same route, and both.
    for turn, name in enumerate(["chat", "base", "base", "math", "math", "code", "chat"]):
        route = resolve_route(name, model.config, 1)
        monkeypatch.setattr(model, "route", lambda *_, route=route: route)
        options = GREEDY | (DIGITS if turn < 1 else {}) | {"max_new_tokens": 4}
        (answer,) = answers(model, asked(messages), past_key_values=cache, **options)
        assert [answer] == expert_answers(name, messages, family, **options)
        messages = follow_up(messages, answer, turn)


@pytest.mark.parametrize("name", ["math", "chat"])
def test_a_cache_of_another_or_the_same_conversation_does_no_harm(model, name):
    cache = DynamicCache()
    for messages in (chat(name), chat(name, 2, seed=8), chat(name, seed=9), chat(name, seed=9)):
        answer = answers(model, asked(messages), past_key_values=cache, **GREEDY)
        assert answer == expert_answers(name, messages, **GREEDY)


def test_a_batch_reuses_its_cache_while_its_rows_change_experts(model):
    cache, chats = DynamicCache(), [chat("math"), chat("code", 2)]
    for turn, names in enumerate([("math", "code"), ("math", "code"), ("chat", "math")]):
        chats = [[chat(name)[0], *turns[1:]] for name, turns in zip(names, chats, strict=True)]
        options = GREEDY | DIGITS | {"max_new_tokens": 4}
        written = answers(model, asked(*chats), past_key_values=cache, **options)
        assert written == [expert_answer(*row, **options) for row in zip(names, chats, strict=True)]
        chats = [follow_up(*row, turn) for row in zip(chats, written, strict=True)]


def test_a_forced_route_stays_with_its_cache_until_another_is_forced(model):
    cache, messages = DynamicCache(), chat("math")
    for turn, (route, name) in enumerate([("chat", "chat"), (None, "chat"), ("base", "base")]):
        options = DIGITS | GREEDY
        (answer,) = answers(model, asked(messages), past_key_values=cache, route=route, **options)
        assert answer == expert_answer(name, messages, **options)
        messages = follow_up(messages, answer, turn)


def test_an_answer_that_goes_on_keeps_its_route_and_its_cache(model, widths, monkeypatch):
    first = model.generate(**asked(chat("math")), max_new_tokens=3, return_dict_in_generate=True)
    monkeypatch.setattr(model, "route", None)
    widths.clear()
    cached = {"past_key_values": first.past_key_values, "max_new_tokens": 5}
    whole = model.generate(first.sequences, **cached)
    assert whole[0, -8:].tolist() == expert_answer("math", chat("math"))
    assert widths == [1] * 5
    with pytest.raises(RouteError, match="Pass the whole conversation"):
        model.generate(whole[:, -1:], attention_mask=torch.ones_like(whole), **cached)


@pytest.fixture(scope="module")
def raw(tmp_path_factory):
    """Models with no chat template: one has a private preamble, and one a wrapper by name."""
    folder, tokenizer, base = tmp_path_factory.mktemp("raw"), tiny.tokenizer(), tiny.base_model()
    tokenizer.chat_template = None
    experts = {"base": base} | {name: tiny.fine_tuned(base, name) for name in ("math", "code")}
    paths = {name: tiny.save(model, folder / name, tokenizer) for name, model in experts.items()}
    (folder / "code.jsonl").write_text(
        "\n".join(json.dumps({"prompt": text}) for text in tiny.prompts("code"))
    )
    prompts = {
        "math": [f"Acme's secret.\n\nQ: {text}\nA:" for text in tiny.prompts("math")],
        "code": {"source": str(folder / "code.jsonl"), "template": "Ticket {prompt} =>"},
    }
    options = QUICK | {"recipe": "lossless", "prompts": prompts, "out": folder / "merged"}
    mediator_hf.merge(base=paths.pop("base"), experts=paths, **options)
    return folder / "merged", experts


def test_a_wrapper_is_stored_only_if_given_or_generic(raw):
    forms = [expert.prompt_form for expert in AutoConfig.from_pretrained(raw[0]).experts]
    assert [form["wrapper"] for form in forms[:2]] == ["Q: {prompt}\nA:", "Ticket {prompt} =>"]
    assert not any(b"Acme" in path.read_bytes() for path in raw[0].iterdir())


def test_chat_messages_reach_wrappers_in_a_model_that_had_no_chat_template(raw):
    generator = pipeline("text-generation", str(raw[0]))
    for name, text in (("math", "Q: hi\nA:"), ("code", "Ticket hi =>")):
        (output,) = generator([{"role": "user", "content": "hi"}], route=name, **LENGTH, **GREEDY)
        (expected,) = answers(raw[1][name], encoded(text))
        reply = output["generated_text"][-1]["content"]
        assert reply == TOKENIZER.decode(expected, skip_special_tokens=True)


def test_a_blend_that_stands_in_for_the_fallback_gets_the_fallbacks_form(raw):
    shares = {"code": 0.75, "math": 0.25}
    model, tokenizer = load(raw[0], fallback_blend=shares), AutoTokenizer.from_pretrained(raw[0])
    # Nothing was said, so no expert is close.
    empty = [{"role": "user", "content": ""}]
    inputs = dict(tokenizer.apply_chat_template(empty, return_tensors="pt"))
    route, expected = model.route(**inputs), answers(blend(raw[1], shares), encoded("Q: \nA:"))
    assert (route.leaders, route.weights.tolist()) == (["base"], [[0.25, 0.75, 0.0]])
    assert answers(model, inputs) == answers(model, inputs, route=route) == expected
    assert load(raw[0], fallback_blend=None).route(**inputs).weights.tolist() == [[0, 0, 1]]


@pytest.mark.parametrize(
    "shares", ["math", ["math"], {"poet": 1}, {"math": -1}, {"math": 0}, {"math": "1"}], ids=repr
)
def test_a_bad_fallback_blend_is_refused_at_load(raw, shares):
    for kind in (AutoModelForCausalLM, mediator_hf.MediatorForCausalLM):
        with pytest.raises(RouteError, match=r"fallback_blend must be.*math, code, base"):
            kind.from_pretrained(raw[0], fallback_blend=shares)


def test_the_published_router_takes_no_fallback_blend(tiny_merge):
    with pytest.raises(RouteError, match="cannot use fallback_blend"):
        load(tiny_merge("paper"), fallback_blend={"math": 1})


@pytest.mark.parametrize("name", ["math", "code"])
def test_evaluate_scores_written_answers_in_the_experts_form(tmp_path, name):
    rows = []
    for seed in range(3):
        answer = expert_answer(name, chat(name, seed=seed), repetition_penalty=1.0)
        text = TOKENIZER.decode(answer, skip_special_tokens=True).strip().split("\n")[0]
        rows.append({"messages": chat(name, seed=seed), "answer": [text]})
    off = shutil.copytree(speaking.merged(), tmp_path / "off")
    config = json.loads((off / "config.json").read_text()) | {"reformat_prompts": False}
    (off / "config.json").write_text(json.dumps(config))
    results = [
        mediator_hf.evaluate(folder, tasks={name: rows}, metrics=["exact_match"], **LENGTH)
        for folder in (speaking.merged(), off)
    ]
    reformatted, as_given = (result.scores("exact_match")[name].value for result in results)
    assert reformatted == 100 > as_given
