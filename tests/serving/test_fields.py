"""Every field of a request is obeyed or refused by name. The fields come from openai's types."""

import asyncio
import json
from types import SimpleNamespace

import pytest
import speaking
import tiny
from openai.types import chat, responses
from openai.types.chat.chat_completion_stream_options_param import ChatCompletionStreamOptionsParam
from openai.types.responses.response_input_param import FunctionCallOutput
from openai.types.shared_params import FunctionDefinition, Reasoning
from oracles import load

from mediator_hf import OptionError
from mediator_hf.serving.api.prompting import ChatPrompt
from mediator_hf.serving.api.requests import ChatBody, CompletionBody, ResponseBody
from mediator_hf.serving.preparation import Preparer

USER = {"role": "user", "content": "hello"}
LEAST = {
    ChatBody: {"messages": [USER]},
    CompletionBody: {"prompt": "hello"},
    ResponseBody: {"input": "hello"},
}
# Other tests show what each of these does.
OBEYED = {"model", "messages", "prompt", "input", "instructions", "suffix", "stream", "seed"}
OBEYED |= {"max_tokens", "max_completion_tokens", "max_output_tokens", "temperature", "top_p"}
OBEYED |= {"frequency_penalty", "presence_penalty", "logit_bias", "stop", "stream_options"}
OBEYED |= {"tools", "parallel_tool_calls", "n", "echo", "logprobs", "top_logprobs"}
LABELS = {"user", "safety_identifier", "prompt_cache_key", "metadata"}
PREFILL = {"messages": [USER, USER | {"role": "assistant"}], "continue_final_message": True}
ASKING = (True, 2, "other", ["other"], {"type": "other"})


def parsed(kind, **fields):
    return kind.parse(json.dumps(LEAST[kind] | fields).encode())


@pytest.mark.parametrize("kind", LEAST)
def test_each_of_openais_fields_is_obeyed_or_refused(kind):
    names = kind.openai_fields.__annotations__.keys() - LEAST[kind].keys()
    for name in names - (OBEYED - {"prompt"}) - LABELS:
        for value in ASKING:
            with pytest.raises(OptionError, match=rf"^`?{name}\b"):
                parsed(kind, **{name: value})
    assert parsed(kind, **dict.fromkeys(names)).settings() == {}


def in_input(item):
    return lambda more: parsed(ResponseBody, input=[item | more])


def in_message(message):
    return lambda more: parsed(ChatBody, messages=[message | more])


CALL = {"name": "add", "arguments": "{}"}
# An openai type, how to send an object of it with more fields, and the fields that are not refused.
NESTED = [
    (chat.ChatCompletionAssistantMessageParam, in_message(USER), "role content name tool_calls"),
    (
        chat.ChatCompletionContentPartTextParam,
        lambda more: in_message(USER)({"content": [{"type": "text", "text": "a"} | more]}),
        "text",
    ),
    (
        FunctionDefinition,
        lambda more: parsed(ChatBody, tools=[{"function": {"name": "add"} | more}]),
        "name description parameters strict",
    ),
    (
        responses.FunctionToolParam,
        lambda more: parsed(ResponseBody, tools=[{"name": "add"} | more]),
        "name description parameters strict",
    ),
    (
        ChatCompletionStreamOptionsParam,
        lambda more: parsed(ChatBody, stream_options=more),
        "include_usage",
    ),
    (responses.ResponseTextConfigParam, lambda more: parsed(ResponseBody, text=more), ""),
    (Reasoning, lambda more: parsed(ResponseBody, reasoning=more), ""),
    (responses.ResponseOutputMessageParam, in_input(USER), "id status role content"),
    (responses.ResponseReasoningItemParam, in_input({"type": "reasoning"}), "id status content"),
    (
        responses.ResponseFunctionToolCallParam,
        in_input({"type": "function_call", **CALL}),
        "id status call_id name arguments",
    ),
    (
        FunctionCallOutput,
        in_input({"type": "function_call_output"}),
        "id status call_id name output",
    ),
]


@pytest.mark.parametrize(("kind", "send", "read"), NESTED, ids=[row[0].__name__ for row in NESTED])
def test_so_is_each_field_inside_them(kind, send, read):
    for name in {*kind.__annotations__, "misspelt"} - {*read.split()}:
        for value in (True, "other"):
            with pytest.raises(OptionError, match=rf"\b{name}\b"):
                send({name: value})


@pytest.mark.parametrize(
    ("kind", "fields", "message"),
    [
        (CompletionBody, {"logprobs": 21}, "^logprobs"),
        (CompletionBody, {"prompt": ["a", 1]}, "^prompt: must be"),
        (CompletionBody, {"prompt": [-1]}, "^prompt: must be"),
        (CompletionBody, {"max_tokens": 0}, "^max_tokens.*echo"),
        (CompletionBody, {"suffix": "a", "echo": True}, "^suffix"),
        (ChatBody, {"n": 129}, "^n: "),
        (ChatBody, {"top_logprobs": 2}, "^top_logprobs: it needs `logprobs`"),
        (ChatBody, {"tool_choice": "required"}, "^tool_choice.*needs `tools`"),
        (ChatBody, {"tool_choice": {"type": "function", "name": "a"}}, "^tool_choice: 'a' is not"),
        (ChatBody, {"tool_choice": {"type": "allowed_tools"}}, "^tool_choice"),
        (ChatBody, {"response_format": {"type": "json_schema"}}, "^response_format.*a schema"),
        (ChatBody, {"continue_final_message": True}, "^continue_final_message.*assistant's"),
        (ChatBody, PREFILL | {"add_generation_prompt": True}, "^continue_final_message"),
        (ChatBody, PREFILL | {"response_format": {"type": "json_object"}}, "`response_format`"),
        (ChatBody, {"web_search_options": {}}, "web_search_options"),
        (ChatBody, {"tools": [{"type": "custom", "custom": {"name": "a"}}]}, "tools.*'custom'"),
        (ChatBody, {"messages": [USER | {"content": [{"type": "image_url"}]}]}, "'image_url'"),
        (ResponseBody, {"tools": [{"type": "web_search"}]}, "tools.*'web_search'"),
        (ResponseBody, {"input": [{"type": "input_image"}]}, "'input_image'"),
        (ResponseBody, {"input": [USER | {"content": [{"type": "input_file"}]}]}, "'input_file'"),
    ],
)
def test_a_refusal_names_what_was_asked_for(kind, fields, message):
    with pytest.raises(OptionError, match=message) as caught:
        parsed(kind, **fields)
    assert caught.value.param.partition(".")[0] in fields


def test_neutral_values_are_accepted():
    shared = {
        "user": "me",
        "frequency_penalty": 0,
        "stream_options": {"include_obfuscation": False},
    }
    parsed(CompletionBody, **shared, n=1, best_of=1, echo=False, suffix="", logit_bias={}, stop=[])
    shared |= {"store": False, "tool_choice": "auto", "service_tier": "auto", "top_logprobs": 0}
    shared |= {"metadata": {"a": "b"}, "parallel_tool_calls": True}
    text, tool = {"type": "text"}, {"type": "function", "name": "add", "strict": False}
    parsed(ChatBody, **shared, n=1, logprobs=False, response_format=text, modalities=["text"])
    shared |= {"text": {"format": text}, "reasoning": {"effort": None}, "tools": [tool]}
    parsed(ResponseBody, **shared, include=[], background=False, truncation="disabled")


@pytest.fixture(scope="module")
def prepared():
    """prepared(body) is the text of the base's prompt, and that of its end tokens."""
    model = load(speaking.merged(), reformat_prompts=False)

    def prepare(body, template=tiny.CHATML, more_tokens=()):
        tokenizer = tiny.tokenizer()
        tokenizer.chat_template = template
        tokenizer.add_tokens(list(more_tokens), special_tokens=True)
        preparer = Preparer("merged", model, tokenizer)
        preparer.text_config = SimpleNamespace(vocab_size=len(tokenizer))
        generation = asyncio.run(preparer.prepare(body.model_copy(update={"model": "base"})))
        return tokenizer.decode(generation.prompt), tokenizer.decode(generation.end_tokens)

    return prepare


def test_the_router_is_given_the_messages_that_the_template_saw():
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = turns(ONE_SYSTEM)
    rest = [{"role": "developer", "content": [{"type": "text", "text": "B"}]}, USER]
    chat = ChatPrompt(tokenizer, parsed(ResponseBody, instructions="A", input=rest), []).render()
    assert chat.text == "[system A\n\nB][user hello]"
    assert chat.messages == [{"role": "system", "content": "A\n\nB"}, USER]


def turns(condition="true", otherwise=""):
    return (
        f"{{% for m in messages %}}{{% if {condition} %}}[{{{{ m.role }}}} {{{{ m.content }}}}]"
        f"{{% else %}}{otherwise}{{% endif %}}{{% endfor %}}"
    )


USUAL_ROLES, RAISES = "m.role in ('system', 'user', 'assistant')", "{{ raise_exception('No') }}"
ONE_SYSTEM = "m.role == 'user' or loop.first and m.role == 'system'"


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (turns(), "[system A][system B][user hello]"),
        (turns(USUAL_ROLES), "[system A][system B][user hello]"),
        (turns(USUAL_ROLES, RAISES), "[system A][system B][user hello]"),
        (turns("m.role != 'developer'", RAISES), "[system A][system B][user hello]"),
        (turns(USUAL_ROLES + " or m.role == 'developer'"), "[system A][developer B][user hello]"),
        (turns(ONE_SYSTEM), "[system A\n\nB][user hello]"),
        (turns(ONE_SYSTEM, RAISES), "[system A\n\nB][user hello]"),
    ],
)
def test_instructions_and_developer_messages_all_reach_the_model(prepared, template, expected):
    rest = [{"role": "developer", "content": "B"}, USER]
    body = parsed(ChatBody, messages=[{"role": "system", "content": "A"}, *rest])
    assert prepared(body, template)[0] == expected
    assert prepared(parsed(ResponseBody, instructions="A", input=rest), template)[0] == expected


def test_instructions_go_before_a_system_message(prepared):
    body = parsed(ResponseBody, instructions="A", input=[{"role": "system", "content": "B"}, USER])
    assert prepared(body, turns())[0] == "[system A][system B][user hello]"


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"messages": [USER, {"role": "critic", "content": "hello"}]}, "role `critic`"),
        ({"messages": [USER | {"name": "Ann"}]}, "`name`"),
        ({"messages": [{"role": "assistant", "name": name} for name in "AB"]}, "`name`"),
        ({"chat_template_kwargs": {"enable_thinking": True}}, "`enable_thinking`"),
    ],
)
def test_what_the_template_would_leave_out_is_refused(prepared, fields, message):
    with pytest.raises(OptionError, match=message):
        prepared(parsed(ChatBody, **fields), turns(USUAL_ROLES))


@pytest.mark.parametrize("roles", [USUAL_ROLES, "m.role in ('user', 'assistant')"])
def test_a_template_that_knows_no_tools_is_given_them_as_text(prepared, roles):
    results = [{"role": "tool", "content": digit} for digit in "56"]
    messages = [USER, {"role": "assistant", "tool_calls": [CALL]}, *results]
    body = parsed(ChatBody, messages=messages, tools=[{"name": "add", "description": "Sums."}])
    head, _, rest = prepared(body, turns(roles, RAISES))[0].partition("hello]")
    assert head.startswith("[system " if "system" in roles else "[user ")
    assert '{"name": "add", "description": "Sums."}' in head
    assert rest == (
        '[assistant <tool_call>\n{"name": "add", "arguments": {}}\n</tool_call>]'
        "[user <tool_response>\n5\n</tool_response>\n<tool_response>\n6\n</tool_response>]"
    )


def test_a_template_need_not_know_what_is_turned_off(prepared):
    fields = {"tools": [{"name": "add"}], "tool_choice": "none"}
    body = parsed(ChatBody, **fields, chat_template_kwargs={"enable_thinking": False})
    assert prepared(body, turns())[0] == "[user hello]"


def test_a_template_need_not_write_names_that_tell_nobody_apart(prepared):
    messages = [USER | {"name": "User"}, {"role": "assistant", "content": "hi", "name": "agent"}]
    body = parsed(ChatBody, messages=messages * 2)
    assert prepared(body, turns())[0] == "[user hello][assistant hi]" * 2


def test_one_prompt_may_come_in_a_list(prepared):
    assert prepared(parsed(CompletionBody, prompt=["good night"]))[0] == "good night"


def test_top_p_outranks_a_greedy_generation_config():
    body = parsed(ChatBody, top_p=0.8, generation_config='{"do_sample": false}')
    assert body.settings() == {"top_p": 0.8, "do_sample": True}


def test_a_suffix_is_for_a_model_that_fills_in_the_middle(prepared):
    body = parsed(CompletionBody, prompt="f(", suffix=")")
    with pytest.raises(OptionError, match=r"^suffix"):
        prepared(body)
    marks = ["<|fim_prefix|>", "<|fim_middle|>", "<|fim_suffix|>", "<|file_sep|>"]
    prompt, ends = prepared(body, more_tokens=marks)
    assert prompt == "<|fim_prefix|>f(<|fim_suffix|>)<|fim_middle|>"
    assert "<|endoftext|>" in ends and "<|file_sep|>" in ends
