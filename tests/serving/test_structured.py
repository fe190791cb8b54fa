"""A schema or a forced call holds whatever the model would write, for real clients too."""

import asyncio
import json
import random
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Literal

import forms
import jsonschema
import openai
import pytest
import speaking
import tiny
import torch
from forms import LENGTH, ORDER, TOOLS, Line, Order, checked_calls
from oracles import load
from pydantic import BaseModel
from servers import (
    BATCHES,
    CHAT,
    MATH,
    Scripted,
    chat_body,
    configured,
    expert_text,
    fetch,
    in_process,
    served,
)

from mediator_hf.serving.api.formats import answer_form
from mediator_hf.serving.api.parsing import CONTENT, REASONING, TOOL_CALL
from mediator_hf.serving.structured.form import CALL, END_CALL, END_THINK, THINK, Schema, Thinking
from mediator_hf.serving.structured.grammar import Matcher, compiled
from mediator_hf.serving.structured.parsing import FormParser
from mediator_hf.serving.vocabulary import Vocabulary

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")
TOKENIZER = speaking.TOKENIZER
# These make a random model close its strings and its object.
CLOSING = {TOKENIZER.convert_tokens_to_ids(mark): 30 for mark in '"}'}


@pytest.fixture(scope="module")
def model():
    """The tokenizer is so small that a prompt with tools needs a longer context."""
    model = load(speaking.merged())
    model.config.text_config.max_position_embeddings = 2048
    return model


def with_schema(schema, **fields):
    return {"type": "json_schema", "json_schema": {"name": "a", "schema": schema, **fields}}


def test_the_openai_package_parses_answers_and_calls(client):
    forms.assert_forms_are_kept(client, "merged", MATH)


def test_the_openai_packages_tool_loop_keeps_its_route(client):
    messages, named = [*MATH], {"type": "function", "function": {"name": "Line"}}
    options = {"model": "merged", "messages": messages, "tools": TOOLS[:1]}
    first = client.chat.completions.parse(**options, tool_choice=named, **LENGTH)
    [call] = first.choices[0].message.tool_calls
    assert isinstance(call.function.parsed_arguments, Line)
    result = {
        "role": "tool",
        "tool_call_id": call.id,
        "content": speaking.chat("code")[1]["content"],
    }
    messages += [first.choices[0].message, result]
    last = client.chat.completions.parse(**options, response_format=Order, **LENGTH)
    assert last.choices[0].message.parsed or checked_calls(last.choices[0].message)
    plain = client.chat.completions.create(model="merged", messages=MATH, max_tokens=1)
    assert first.route == last.route == plain.route and first.confidence == plain.confidence


class Anything(BaseModel):
    """JSON mode promises an object, and no fields."""

    size: Literal["small", "large"] | None = None


@pytest.mark.parametrize("method", ["json_schema", "function_calling", "json_mode"])
def test_langchain_gets_structured_output(client, method):
    from langchain_openai import ChatOpenAI

    options = {"logit_bias": CLOSING, "include_response_headers": True} | LENGTH
    chat = ChatOpenAI(base_url=str(client.base_url), api_key="k", model="merged", **options)
    schema = Anything if method == "json_mode" else Order
    found = chat.with_structured_output(schema, method=method, include_raw=True).invoke(MATH)
    assert isinstance(found["parsed"], schema)
    about = found["raw"].response_metadata
    assert about["system_fingerprint"] == client.app.version.fingerprint
    assert about["headers"]["x-mediator-expert"] == "math"


def test_the_model_chooses_among_what_the_schema_allows(client):
    digits = TOKENIZER.convert_tokens_to_ids(list("123456789"))
    options = {"response_format": with_schema({"enum": [*range(1, 10)]}), "temperature": 0}
    options["logit_bias"] = {TOKENIZER.encode(" ")[0]: -100}
    expected = []
    for name in speaking.EXPERTS:
        logits = speaking.stock(name)(**speaking.encoded(speaking.expert_prompt(name, MATH))).logits
        expected.append(str(1 + int(logits[0, -1, digits].argmax())))
    assert [served(client, MATH, name, **options) for name in speaking.EXPERTS] == expected
    assert len(set(expected)) > 1


def test_constrained_and_free_answers_share_a_batch_and_equal_their_solo_runs(client, monkeypatch):
    cases = [(name, is_held) for name in speaking.SYSTEMS for is_held in (True, False)]

    def ask(case, **more):
        options = {"response_format": ORDER} | LENGTH if case[1] else {}
        return served(client, speaking.chat(case[0]), seed=0, **options, **more)

    alone = [
        ask((name, True), **configured(max_time=600))
        if held
        else expert_text(name, speaking.chat(name))
        for name, held in cases
    ]
    if BATCHES:
        monkeypatch.setattr(client.app.version.engine, "threads", None)
    with ThreadPoolExecutor(len(cases)) as threads:
        assert [*threads.map(ask, cases)] == alone
    # qa has saved a ban on repeated tokens, which no JSON could obey.
    assert all(Order.model_validate_json(text) for text in alone[::2])


@pytest.mark.parametrize("stop", ["\n", "}", "Line", END_CALL])
def test_a_stop_string_that_would_cut_every_forced_call_is_refused(client, stop):
    options = {"tools": TOOLS[:1], "tool_choice": "required", "stop": ["Observation:", stop]}
    with pytest.raises(openai.BadRequestError) as caught:
        client.chat.completions.create(model="merged", messages=MATH, **options)
    assert caught.value.param == "stop"


def test_the_openai_package_gathers_a_stream_of_several_answers(client):
    options = {"response_format": Order, "n": 8, "temperature": 1, "seed": 0, "logprobs": True}
    options |= {"model": "merged", "messages": MATH} | LENGTH
    with client.chat.completions.stream(**options) as stream:
        streamed = stream.get_final_completion().choices
    whole = client.chat.completions.parse(**options).choices
    assert [each.message.parsed for each in streamed] == [each.message.parsed for each in whole]


def test_an_answer_that_is_cut_short_says_so(client):
    with pytest.raises(openai.LengthFinishReasonError):
        client.chat.completions.parse(
            model="qa", messages=MATH, response_format=Order, max_tokens=5
        )


CHAIN = {f"a{n}": {"$ref": f"#/$defs/a{n + 1}"} for n in range(3000)} | {"a3000": {}}
SET = {"type": "array", "uniqueItems": True, "maxItems": 1, "items": {"type": "null"}}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"response_format": with_schema(SET)}, 'uniqueItems.*"strict": false'),
        ({"response_format": with_schema(SET | {"x-guidance": {"lenient": True}})}, "uniqueItems"),
        ({"response_format": with_schema({"type": "number", "enum": []})}, "Unsatisfiable"),
        ({"response_format": with_schema({"$ref": "other.json"})}, "other.json"),
        ({"response_format": with_schema({"$ref": "#"})}, "cannot be enforced"),
        ({"response_format": with_schema({"$defs": CHAIN, "$ref": "#/$defs/a0"})}, "too deeply"),
        ({"response_format": ORDER, "generation_config": '{"num_beams": 2}'}, "num_beams"),
        ({"tools": [{"name": "a", "parameters": {"not": {}}}], "tool_choice": "required"}, "not"),
    ],
)
def test_what_cannot_be_enforced_is_refused_by_name(client, fields, message):
    with pytest.raises(openai.BadRequestError) as caught:
        served(client, MATH, extra_body=fields)
    assert caught.value.param == next(iter(fields))
    assert re.search(message, caught.value.body["message"])


def test_a_schema_that_is_not_strict_may_have_any_keyword(client):
    answer = served(client, MATH, response_format=with_schema(SET, strict=False))
    assert json.loads(answer) in ([], [None])


def test_calls_are_found_in_a_free_answer_if_the_server_wrote_the_tools(model):
    engine = Scripted()
    engine.say(f'Well.\n{CALL}\n{{"name": "stop", "arguments": {{}}}}\n{END_CALL}')
    with in_process(model, engine) as client:
        reply = client.chat.completions.create(model="qa", messages=MATH, tools=TOOLS[1:])
        assert reply.choices[0].message.content == "Well."
        assert checked_calls(reply.choices[0].message) == ["stop"]
        assert engine.asked[-1].grammar is None
        other_form = "{% for t in tools %}{{ t.function.name }}{% endfor %}" + tiny.CHATML
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(model.reader.tokenizer, "chat_template", other_form)
            status, refusal = fetch(client, CHAT, chat_body(model="base", tools=TOOLS))
        assert (status, json.loads(refusal)["error"]["param"]) == (400, "tools")


MARKS = [THINK, END_THINK, CALL, END_CALL]
FORMS = ["json", "required", "json or calls", "text or calls"]


def tricky_form(name, words):
    """Return a form and its tools. A string of its JSON may hold the marks that part an answer."""
    schema = {"type": "object", "properties": {"a": {"enum": [words, '"}\n']}}}
    schema |= {"required": ["a"], "additionalProperties": False}
    tools = (
        [] if name == "json" else [*TOOLS, {"function": {"name": 'o"dd é', "parameters": schema}}]
    )
    content, choice = (
        Schema(schema) if "json" in name else None,
        name if name == "required" else None,
    )
    return answer_form("", content, tools, choice, "text" not in name), tools


def random_answer(grammar, tokenizer, rng):
    """Return the text of each token of a random walk through a grammar, with a taste for marks."""
    matcher, tokens, wanted = Matcher(grammar), [], []
    while not tokens or tokens[-1] not in grammar.end_tokens:
        allowed = matcher.allowed()
        if not wanted and rng.random() < 0.3:
            wanted = tokenizer.encode(rng.choice([*MARKS, CALL[:-2], " \n", tokenizer.eos_token]))
        choices = [token for token in allowed.nonzero()[:, 0].tolist() if token not in HALVES]
        token = wanted.pop(0) if wanted else None
        tokens.append(token if token in choices else rng.choice(choices or allowed.nonzero()[0]))
        matcher.take(int(tokens[-1]))
    return tokenizer.decode(torch.tensor(tokens[:-1]).tolist())


HALVES = {token for token in range(len(TOKENIZER)) if not TOKENIZER.decode([token]).isascii()}


@pytest.mark.parametrize("are_tokens", [False, True])
@pytest.mark.parametrize("name", FORMS)
def test_all_that_a_grammar_allows_is_parsed_however_it_arrives(name, are_tokens):
    tokenizer, rng, kinds = tiny.tokenizer(), random.Random(0), set()
    tokenizer.add_tokens(MARKS if are_tokens else [])
    form, tools = tricky_form(name, "a" if are_tokens else " ".join(MARKS))
    schemas = {t["function"]["name"]: t["function"].get("parameters", {}) for t in tools}
    for thinking in Thinking:
        form = replace(form, thinking=thinking)
        grammar = asyncio.run(compiled(form, Vocabulary(tokenizer, len(tokenizer)), [3]))
        for _ in range(12):
            text, parser = random_answer(grammar, tokenizer, rng), FormParser(form)
            whole = FormParser(form).feed(text, last=True)
            streamed = [piece for letter in text for piece in parser.feed(letter)]
            streamed += parser.feed("", last=True)

            def of(kind, pieces=whole):
                return "".join(piece.text for piece in pieces if piece.kind == kind)

            assert all(of(kind) == of(kind, streamed) for kind in (REASONING, CONTENT, TOOL_CALL))
            calls = [piece for piece in whole if piece.kind == TOOL_CALL]
            for call in calls:
                jsonschema.validate(json.loads(call.text), schemas[call.name])
            if form.free_text:
                assert CALL not in of(CONTENT) and len(calls) <= 1
            elif calls:
                assert not of(CONTENT)
            else:
                jsonschema.validate(json.loads(of(CONTENT)), form.content.schema)
            kinds |= {piece.kind for piece in whole}
    assert REASONING in kinds and (TOOL_CALL in kinds) == bool(form.calls)
    assert (CONTENT in kinds) == (name != "required")


@pytest.mark.parametrize(
    ("ending", "can_think", "expected"),
    [
        ("assistant\n", False, Thinking.NEVER),
        ("assistant\n", True, Thinking.MAYBE),
        ("assistant\n<think>\n", True, Thinking.BEGUN),
        ("assistant\n<think>\n\n</think>\n\n", True, Thinking.NEVER),
    ],
)
def test_a_prompts_end_says_whether_reasoning_may_come_first(ending, can_think, expected):
    assert Thinking.after(ending, can_think) is expected
