"""What the server makes of a request and of an answer's tokens, with a scripted engine."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import speaking
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent
from oracles import load
from pydantic import TypeAdapter
from servers import PATIENCE, Scripted, in_process, llama_2_tokenizer, wait_until

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")

HELLO = [{"role": "user", "content": "hello"}]
LLAMA_2 = llama_2_tokenizer()
CALL = '<tool_call>\n{"name": "add", "arguments": {"a": %d}}\n</tool_call>'
FULL = f"<think>\nSums, é.\n</think>\n\nOne moment.\n{CALL % 1}\n{CALL % 2}"
TEMPLATE = (
    "{{ mood }}{% for tool in tools or [] %}{{ tool.function.name }};{% endfor %}"
    "{% for m in messages %}{% if m.role == 'critic' %}{{ raise_exception('No critics') }}"
    "{% endif %}[{{ m.role }} {{ m.content }}{% for call in m.tool_calls %}"
    " {{ call.function.name }}({{ call.function.arguments.a }}){% endfor %}]{% endfor %}"
    "<|im_start|>assistant\n{{ opening }}"
)


@pytest.fixture(scope="module")
def client(tiny_merge):
    model = load(tiny_merge("lossless", "qwen2"), reformat_prompts=False)
    model.reader.tokenizer.chat_template = TEMPLATE
    with in_process(model, Scripted()) as client:
        client.engine = client.app.version.engine
        yield client


def ask(client, stream=False, messages=HELLO, **options):
    """Return the message's content, reasoning and calls, and why it ended."""
    reply = client.chat.completions.create(model="qa", messages=messages, stream=stream, **options)
    if stream:
        chunks = [ChatCompletionChunk.model_validate(part.to_dict()).choices[0] for part in reply]
        parts, reason = [chunk.delta for chunk in chunks], chunks[-1].finish_reason
        assert not any(chunk.finish_reason for chunk in chunks[:-1])
    else:
        (choice,) = ChatCompletion.model_validate(reply.to_dict()).choices
        parts, reason = [choice.message], choice.finish_reason
    calls = [call.function for part in parts for call in part.tool_calls or ()]
    return (
        "".join(part.content or "" for part in parts),
        "".join(getattr(part, "reasoning_content", "") for part in parts),
        [(call.name, json.loads(call.arguments)) for call in calls],
        reason,
    )


def prompt(client):
    return speaking.TOKENIZER.decode(client.engine.asked[-1].prompt)


@pytest.mark.parametrize("stream", [False, True])
def test_the_base_familys_reasoning_and_calls_are_parsed(client, stream):
    client.engine.say(FULL)
    calls = [("add", {"a": 1}), ("add", {"a": 2})]
    assert ask(client, stream) == ("One moment.", "Sums, é.", calls, "tool_calls")
    client.engine.say(" 1 < 2 \n")
    assert ask(client, stream) == (" 1 < 2 \n", "", [], "stop")
    client.engine.say("Hm.</think>Yes")
    opened = {"chat_template_kwargs": {"opening": "<think>\n"}}
    assert ask(client, stream, extra_body=opened) == ("Yes", "Hm.", [], "stop")


@pytest.mark.parametrize("broken", ['{"name": "ad', "{oops}</tool_call> and more", "3</tool_call>"])
def test_a_broken_call_stays_text(client, broken):
    client.engine.say(words := f"Well.<tool_call>{broken}", end=False)
    assert ask(client) == (words, "", [], "length")


def test_a_response_has_an_item_for_each_part(client):
    client.engine.say(FULL)
    whole = Response.model_validate(client.responses.create(model="qa", input="hello").to_dict())
    with client.responses.stream(model="qa", input="hello") as stream:
        deltas = [event.delta for event in stream if event.type == "response.output_text.delta"]
        streamed = stream.get_final_response()
    for reply in (whole, streamed):
        reasoning, _, *calls = reply.output
        assert (reasoning.content[0].text, reply.output_text) == ("Sums, é.", "One moment.")
        assert [json.loads(call.arguments) for call in calls] == [{"a": 1}, {"a": 2}]
        assert len({call.call_id for call in calls}) == 2
        assert reply.usage.output_tokens == len(client.engine.script)
    assert "".join(deltas) == "One moment."
    events = [e.to_dict() for e in client.responses.create(model="qa", input="hello", stream=True)]
    events = TypeAdapter(list[ResponseStreamEvent]).validate_python(events)
    assert [event.sequence_number for event in events] == list(range(len(events)))


def test_tools_and_their_results_reach_the_template(client):
    client.engine.say("ok")
    expected = "calmadd;[system Be][user a b][assistant  add(4)][tool 5]<|im_start|>assistant\n"
    function, mood = {"name": "add", "arguments": '{"a": 4}'}, {"mood": "calm"}
    messages = [
        {"role": "system", "content": "Be"},
        {"role": "user", "content": [{"type": "text", "text": letter} for letter in "ab"]},
        {"role": "assistant", "content": None, "tool_calls": [{"id": "1", "function": function}]},
        {"role": "tool", "tool_call_id": "1", "content": "5"},
    ]
    options = {"extra_body": {"chat_template_kwargs": mood}}
    ask(
        client,
        False,
        messages,
        tools=[{"type": "function", "function": {"name": "add"}}],
        **options,
    )
    assert prompt(client) == expected
    items = [
        {"role": "user", "content": "a b"},
        {"type": "function_call", "call_id": "1", **function},
        {"type": "function_call_output", "call_id": "1", "output": "5"},
    ]
    tools = [{"type": "function", "name": "add"}]
    client.responses.create(model="qa", input=items, instructions="Be", tools=tools, **options)
    assert prompt(client) == expected
    with pytest.raises(openai.BadRequestError, match="No critics"):
        ask(client, messages=[{"role": "critic", "content": "no"}])


@pytest.mark.parametrize("stream", [False, True])
def test_a_stop_string_ends_the_answer(client, stream):
    client.engine.say("1+2+3=6")
    assert ask(client, stream, stop=["+4", "+3"]) == ("1+2", "", [], "stop")
    kept = {"include_stop_str_in_output": True}
    assert ask(client, stream, stop="+3", extra_body=kept)[0] == "1+2+3"
    assert ask(client, stream, stop="67")[0] == "1+2+3=6"


def test_a_special_token_can_be_part_of_a_stop_string(client):
    client.engine.say("1<|im_start|>23")
    reply = client.completions.create(model="qa", prompt="a", stop="<|im_start|>2")
    assert (reply.choices[0].text, reply.usage.completion_tokens) == ("1", 3)


def test_a_response_that_is_cut_short_is_incomplete(client):
    client.engine.say("1234", end=False)
    whole = client.responses.create(model="qa", input="hello", max_output_tokens=4)
    *_, last = client.responses.create(model="qa", input="hello", stream=True)
    assert (
        TypeAdapter(ResponseStreamEvent).validate_python(last.to_dict()).type.endswith("incomplete")
    )
    for reply in (whole, last.response):
        assert (reply.status, reply.output[0].status) == ("incomplete", "incomplete")
        assert reply.incomplete_details.reason == "max_output_tokens"
        assert (reply.output_text, reply.usage.output_tokens) == ("1234", 4)


@pytest.mark.parametrize("stream", [False, True])
def test_a_request_can_allow_one_call_or_none(client, stream):
    tools = [{"type": "function", "function": {"name": "add"}}]
    client.engine.say(FULL)
    one = ("One moment.", "Sums, é.", [("add", {"a": 1})], "tool_calls")
    assert ask(client, stream, tools=tools, parallel_tool_calls=False) == one
    content, _, calls, reason = ask(client, stream, tools=tools, tool_choice="none")
    assert (content, calls, reason) == (f"One moment.\n{CALL % 1}\n{CALL % 2}", [], "stop")
    assert "add" not in prompt(client)


def test_a_reply_can_be_sent_back_as_it_came(client):
    client.engine.say(FULL)
    with client.chat.completions.stream(model="qa", messages=HELLO) as stream:
        message = stream.get_final_completion().choices[0].message
    for sent in (message, message.model_dump()):
        ask(client, messages=[*HELLO, sent])
        assert "One moment. add(1) add(2)]" in prompt(client)
    with client.responses.stream(model="qa", input=HELLO) as stream:
        items = stream.get_final_response().output
    for sent in (items, [item.model_dump() for item in items]):
        client.responses.create(model="qa", input=[*HELLO, *sent])
        assert "One moment. add(1) add(2)]" in prompt(client)


@pytest.mark.parametrize("finishes", [True, False])
def test_a_server_that_stops_lets_answers_finish_or_says_why_not(tiny_merge, finishes):
    engine, go_on = Scripted(), threading.Event()
    engine.say("12")
    engine.script.insert(1, go_on)
    model, seconds = load(tiny_merge("lossless", "qwen2")), PATIENCE if finishes else 0
    with in_process(model, engine, seconds) as client, ThreadPoolExecutor() as threads:
        answers = [threads.submit(ask, client, stream) for stream in (False, True)]
        events = client.responses.create(model="qa", input="hello", stream=True)
        wait_until(lambda: len(engine.asked) == 3)
        client.server.should_exit = True
        wait_until(lambda: client.app.admission.deadline is not None)
        if finishes:
            go_on.set()
        errors, last = [answer.exception() for answer in answers], [*events][-1].response
        go_on.set()
    if finishes:
        assert [answer.result()[0] for answer in answers] == ["12", "12"]
        assert last.output_text == "12"
    else:
        assert all("shutting down" in error.message for error in (*errors, last.error))
        assert (errors[0].status_code, last.status) == (503, "failed")


def test_a_stream_reports_usage_if_asked(client):
    client.engine.say("123")
    options = {"stream": True, "stream_options": {"include_usage": True}}
    *_, last = client.completions.create(model="qa", prompt="45", **options)
    assert (last.choices, last.usage.prompt_tokens, last.usage.completion_tokens) == ([], 2, 4)


def test_the_default_length_is_1024_tokens(client, monkeypatch):
    monkeypatch.setattr(client.app.version.preparer, "context", 4096)
    ask(client)
    assert client.engine.asked[-1].max_new_tokens == 1024


def test_a_failure_is_reported_without_its_details(client):
    client.engine.script = [70, RuntimeError("private")]
    with pytest.raises(openai.InternalServerError, match="log has the cause") as caught:
        ask(client)
    assert "private" not in str(caught.value)
    with pytest.raises(openai.APIError, match="log has the cause"):
        ask(client, stream=True)
    *_, last = client.responses.create(model="qa", input="hello", stream=True)
    assert last.response.status == "failed"


def test_only_a_completion_starts_with_a_space(client, monkeypatch):
    monkeypatch.setattr(client.app.version.preparer, "tokenizer", LLAMA_2)
    monkeypatch.setattr(LLAMA_2, "chat_template", TEMPLATE)
    client.engine.script = LLAMA_2.convert_tokens_to_ids(["▁f", "o", "x"])
    assert client.completions.create(model="qa", prompt="a red").choices[0].text == " fox"
    assert client.completions.create(model="qa", prompt="a", stop=" f").choices[0].text == ""
    assert ask(client)[0] == "fox"
