"""Conversations survive the trip through token ids, and from any template to any other."""

import functools
import itertools

import pytest
import tiny
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from speaking import ZEPHYR
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from mediator_hf.prompts import Example
from mediator_hf.prompts.source import PromptLayout
from mediator_hf.routing.forms import (
    PLAIN_CHAT,
    PLAIN_LABELS,
    generic_wrapper,
    prompt_form,
    start_text,
    transcript_template,
)
from mediator_hf.runtime.conversations import ConversationReader, Prompt
from mediator_hf.runtime.spans import known_marks, spans_of

SPECIALS = ["<|im_start|>", "<|im_end|>", "<|head|>", "<|/head|>", "<|eot|>", "<turn>", "</turn>"]
SYSTEM = (
    "{% set has = messages[0].role == 'system' %}{% set rest = messages[1:] if has else messages %}"
    "{% set system = messages[0].content if has else '' %}"
)
CHATS = {
    "chatml": tiny.CHATML,
    "chatml with a default": (
        "{% if messages[0].role != 'system' %}"
        "{{ '<|im_start|>system\\nYou are Tiny.<|im_end|>\\n' }}{% endif %}" + tiny.CHATML
    ),
    "llama 3": SYSTEM
    + (
        "{{ bos_token + '<|head|>system<|/head|>\\n\\nToday: ' + strftime_now('%d %b %Y') }}"
        "{{ '\\n\\n' + system + '<|eot|>' }}{% for m in rest %}"
        "{{ '<|head|>' + m.role + '<|/head|>\\n\\n' + m.content | trim + '<|eot|>' }}{% endfor %}"
        "{{ '<|head|>assistant<|/head|>\\n\\n' }}"
    ),
    "llama 2": SYSTEM
    + (
        "{% for m in rest %}{% if m.role == 'user' %}{{ bos_token + '[INST] ' }}"
        "{% if has and loop.first %}{{ '<<SYS>>\\n' + system + '\\n<</SYS>>\\n\\n' }}{% endif %}"
        "{{ m.content + ' [/INST]' }}{% else %}{{ ' ' + m.content + ' ' + eos_token }}{% endif %}"
        "{% endfor %}"
    ),
    "mistral": (
        "{{ bos_token }}{% for m in messages %}"
        "{% if m.role == 'user' %}{{ '[INST] ' + m.content + ' [/INST]' }}"
        "{% elif m.role == 'assistant' %}{{ ' ' + m.content + eos_token }}{% endif %}{% endfor %}"
    ),
    "gemma": (
        "{{ bos_token }}{% for m in messages %}"
        "{% if m.role == 'system' %}{{ raise_exception('No system role') }}{% endif %}"
        "{{ '<turn>' + m.role.replace('assistant', 'model') + '\\n' + m.content | trim }}"
        "{{ '</turn>\\n' }}{% endfor %}{{ '<turn>model\\n' }}"
    ),
    "zephyr": ZEPHYR,
    "thinking": tiny.CHATML
    + "{% if enable_thinking is false %}{{ '<think>\\n\\n</think>\\n\\n' }}{% endif %}",
}
WRAPPERS = {
    "question": "Question: {prompt}\nAnswer:",
    "alpaca": "### Instruction:\n{prompt}\n\n### Response:\n",
}
STYLES = [*CHATS, *WRAPPERS]
NO_SYSTEM = ("mistral", "gemma")
KINDS = ("bytes", "sentencepiece", "legacy sentencepiece")

# Small letters only, so that no marker turns up in a turn by chance.
WORDS = st.text("abc xyz\n.?:{}é世", max_size=20).map(str.strip)
SPOKEN = WORDS.filter(bool)
CONVERSATIONS = st.builds(
    lambda earlier, last: (
        *itertools.chain(*((("user", a), ("assistant", b)) for a, b in earlier)),
        ("user", last),
    ),
    st.lists(st.tuples(SPOKEN, WORDS), max_size=2),
    SPOKEN,
)


def backend(kind):
    if kind == "bytes":
        return tiny.tokenizer().backend_tokenizer
    pieces = ["▁", *map(chr, range(33, 127)), "▁Q", *(f"<0x{byte:02X}>" for byte in range(256))]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    built = Tokenizer(models.BPE(vocabulary, [("▁", "Q")], byte_fallback=True))
    if kind == "sentencepiece":
        built.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    else:
        # This kind adds a space after every special token.
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        built.normalizer = normalizers.Sequence(steps)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    built.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=1)])
    return built


@functools.cache
def tokenizer(kind, style):
    built = backend(kind)
    built.add_special_tokens(["<s>", "</s>", *SPECIALS])
    if kind != "bytes":
        start = [("<s>", built.token_to_id("<s>"))]
        built.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=start)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=built, bos_token="<s>", eos_token="</s>", chat_template=CHATS.get(style)
    )


def form(kind, style):
    if style in CHATS:
        return {"chat_template": CHATS[style], "wrapper": None, "chat": True}
    template = transcript_template(WRAPPERS[style], start_text(tokenizer(kind, style)))
    return {"chat_template": template, "wrapper": WRAPPERS[style], "chat": False}


@functools.cache
def reader(kind, *styles):
    """Return a reader of these styles. The first is the tokenizer's own."""
    return ConversationReader(tokenizer(kind, styles[0]), [form(kind, style) for style in styles])


def written(kind, style, turns, system="", **options):
    """Return token ids as someone who uses that style would make them."""
    writer = tokenizer(kind, style)
    if style in WRAPPERS:
        text, gap = f"{system}\n\n" if system else "", " " if style == "question" else ""
        for role, words in turns:
            text += WRAPPERS[style].format(prompt=words) if role == "user" else f"{gap}{words}\n\n"
        return writer.encode(text)
    if system and style in NO_SYSTEM:
        turns, system = [("user", f"{system}\n\n{turns[0][1]}"), *turns[1:]], ""
    messages = [{"role": role, "content": words} for role, words in turns]
    if system:
        messages.insert(0, {"role": "system", "content": system})
    options |= {"add_generation_prompt": True, "return_dict": False}
    return writer.apply_chat_template(messages, **options)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("style", STYLES)
@settings(max_examples=10, deadline=None, derandomize=True)
@given(CONVERSATIONS, WORDS)
def test_a_conversation_is_read_back_from_its_ids(kind, style, turns, system):
    system, known = "" if style in NO_SYSTEM else system, reader(kind, style)
    found = known.content(known.parse(known.decode(written(kind, style, turns, system))))
    assert (found.turns, found.system, found.reply, found.exact) == (turns, system, "", True)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("system", ["", "Be kind. Be brief"])
def test_each_answer_is_scored_on_the_route_of_its_prompt(kind, style, system):
    # The answers hold the marks of a wrapper that the reader knows too.
    said = [
        "é世? a",
        "b. Question: c",
        "x: y",
        "世!\nAnswer: z" if style in CHATS else "世!",
        "end",
    ]
    turns = [*zip(itertools.cycle(["user", "assistant"]), said)]
    known, ids = reader(kind, style, "question"), written(kind, style, turns, system)
    spans = spans_of(known, known_marks(known, ()), ids, [], set())
    for count in (1, 3):
        prompt = len(written(kind, style, turns[:count], system))
        answered = next(n for n in range(len(ids)) if said[count] in known.decode(ids[:n]))
        for position in (prompt - 1, answered - 1):
            assert [span.read for span in spans if span.start <= position][-1] == prompt


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("source", STYLES)
@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.sampled_from(STYLES), CONVERSATIONS, WORDS)
def test_any_form_becomes_any_other(kind, source, target, turns, system):
    system, known = "" if source in NO_SYSTEM else system, reader(kind, source, target)
    ids = known.reformatted(written(kind, source, turns, system), form(kind, target))
    assert ids == written(kind, target, turns, system)


@pytest.mark.parametrize("default", CHATS)
@pytest.mark.parametrize("style", STYLES)
def test_a_prompt_in_an_experts_own_form_is_read_and_left_alone(default, style):
    turns = ("user", "a b"), ("assistant", "c"), ("user", "x y")
    known, ids = reader("bytes", default, *STYLES), written("bytes", style, turns)
    assert known.content(known.parse(known.decode(ids))).turns == turns
    assert known.reformatted(ids, form("bytes", style)) == ids


ROLES = {"s": "system", "u": "user", "a": "assistant"}
# Roles in an unusual order, each with a text of its own, and the same as questions and answers.
UNUSUAL = {
    "a0 u1": "u1",
    "s0 a1 u2 a3 u4": "s0 u2 a3 u4",
    "a0 a1 u2": "u2",
    "a0 s1 u2": "s1 u2",
    "u0 u1": "u0+1",
    "u0 u1 a2 a3 u4": "u0+1 a2+3 u4",
    "s0 s1 u2": "s0+1 u2",
    "s0 u1 a2 s3 u4": "s0+3 u1 a2 u4",
    "u0 s1 u2": "s1 u0+2",
    "s0 u1 s2": "s0+2 u1",
}


def scripted(script):
    return tuple(
        (ROLES[turn[0]], "\n\n".join(f"text {number}" for number in turn[1:].split("+")))
        for turn in script.split()
    )


def as_questions(kind, script, style="question"):
    turns = scripted(UNUSUAL[script])
    system = dict(turns).get("system", "")
    return written(kind, style, turns[bool(system) :], system)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("style", [*CHATS, "supplied"])
def test_greetings_repeated_roles_and_later_system_turns_are_turns(kind, style):
    if style == "supplied":
        plain = tokenizer(kind, "question")
        template = transcript_template(PLAIN_CHAT, start_text(plain), PLAIN_LABELS)
        forms = [form(kind, "chatml") | {"chat_template": template}, form(kind, "question")]
        known = ConversationReader(plain, forms)
    else:
        known, template = reader(kind, style, "question"), CHATS[style]
    # The other templates leave no trace of such a system turn's role.
    marks_system = style not in (*NO_SYSTEM, "llama 2")
    for script in (script for script in UNUSUAL if marks_system or "s" not in script):
        messages = scripted(script)
        ids = known.encode(known.render(messages, template))
        found = known.content(known.parse(known.decode(ids)))
        assert found.turns == tuple(turn for turn in messages if turn[0] != "system"), script
        system = {"s0": "text 0", "a0 s1": "text 1"}
        assert found.system == system.get(script[:2], system.get(script[:5], "")), script
        assert (found.messages, found.reply, found.exact) == (messages, "", True), script
        assert known.reformatted(ids, form(kind, "question")) == as_questions(kind, script), script


@pytest.mark.parametrize("script", UNUSUAL)
def test_a_chat_template_keeps_the_unusual_turns_that_it_can_write(script):
    strict = form("bytes", "zephyr") | {
        "chat_template": "{% for m in messages if m.role != 'system' %}"
        "{% if (m.role == 'user') != (loop.index0 % 2 == 0) %}{{ raise_exception('Alternate') }}"
        "{% endif %}{% endfor %}{% if messages[1:] | selectattr('role', 'eq', 'system') | list %}"
        "{{ raise_exception('One system prompt') }}{% endif %}" + ZEPHYR
    }
    known = reader("bytes", "chatml", "zephyr", "gemma", "llama 2")
    ids = written("bytes", "chatml", scripted(script))
    assert known.reformatted(ids, form("bytes", "chatml")) == ids
    kept = written("bytes", "zephyr", scripted(script))
    assert known.reformatted(ids, form("bytes", "zephyr")) == kept
    assert known.reformatted(ids, strict) == as_questions("bytes", script, "zephyr")
    for style in ("gemma", "llama 2") if "s" in script else ():
        assert known.reformatted(ids, form("bytes", style)) == as_questions("bytes", script, style)


@pytest.mark.parametrize("style", STYLES)
@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.data())
def test_markers_in_any_order_are_read_and_lose_no_question(style, data):
    known = reader("bytes", style, "question", "gemma")
    chat = known.decode(written("bytes", style, scripted("u0 a0 u0"), "text 0"))
    pieces = st.sampled_from([*chat.split("text 0"), *SPECIALS[:2], "</s>", "[INST] ", "\n", "a"])
    before, after = (data.draw(st.lists(pieces, max_size=5).map("".join)) for _ in range(2))
    asked = known.decode(written("bytes", style, [("user", "my question")]))
    for text in (before + after, before + asked):
        assert known.content(known.parse(text)).turns[-1][0] == "user"
        for target in ("question", "gemma"):
            again = known.decode(known.reformatted(known.encode(text), form("bytes", target)))
            assert ("my question" in again) == ("my question" in text)


def test_joined_turns_are_wrapped_once_and_an_answer_goes_on():
    known, turns = reader("bytes", "chatml", "question"), [("user", "Question: a\nAnswer:")] * 2
    ids = written("bytes", "chatml", [("assistant", "Hello"), *turns]) + known.encode(" so")
    assert known.decode(known.reformatted(ids, form("bytes", "question"))) == (
        "Question: a\n\na\nAnswer: so"
    )


def test_the_switch_for_thinking_is_passed_on_and_is_not_part_of_the_answer():
    turns, known = [("user", "a")], reader("bytes", "thinking", "question")
    ids = written("bytes", "thinking", turns, enable_thinking=False)
    assert known.reformatted(ids, form("bytes", "question")) == written("bytes", "question", turns)
    wrapped = form("bytes", "thinking") | {"wrapper": "Q: {prompt}"}
    expected = written("bytes", "thinking", [("user", "Q: a")], enable_thinking=False)
    assert known.reformatted(ids, wrapped) == known.reformatted(expected, wrapped) == expected


def test_an_unfinished_answer_keeps_its_own_tokens():
    turns, known = [("user", "a")], reader("bytes", "chatml", "question")
    # Letter by letter, and ending in half a character: its text would not give these back.
    reply = [*(known.encode(letter)[0] for letter in " east in the rain"), known.encode("é")[0]]
    ids = known.reformatted(written("bytes", "chatml", turns) + reply, form("bytes", "question"))
    assert ids == written("bytes", "question", turns) + reply


USER, ANSWER = "<|im_start|>user\nhi<|im_end|>\n", "<|im_start|>assistant\n"


@pytest.mark.parametrize(
    "text",
    [
        "bare text",
        "Question: one with no counterpart",
        "A passage.\nQuestion: what?\nAnswer:",
        USER,
        USER + ANSWER + "finished<|im_end|>\n" + ANSWER,
        USER + ANSWER + "finished<|im_end|>\n",
        "a preamble" + USER + ANSWER,
        "a preamble<|im_start|>system\nYou are Tiny.<|im_end|>\n" + USER + ANSWER,
        USER + ANSWER + "call<|im_end|>\n<|im_start|>tool\n4<|im_end|>\n" + ANSWER,
        "<|im_start|>user\nan <|eot|> inside<|im_end|>\n" + ANSWER,
    ],
)
@pytest.mark.parametrize("default", ["chatml", "chatml with a default"])
def test_what_cannot_be_accounted_for_stays_as_given(default, text):
    known = reader("bytes", default, "question", "zephyr")
    assert known.reformatted(known.encode(text), form("bytes", "zephyr")) == known.encode(text)


def test_a_chat_written_without_the_default_system_prompt_is_recognised():
    known = reader("bytes", "chatml with a default", "question")
    ids = known.reformatted(known.encode(USER + ANSWER), form("bytes", "question"))
    assert known.decode(ids) == "Question: hi\nAnswer:"


def test_a_wrapper_inside_a_chat_turn_is_not_doubled():
    known, inner = reader("bytes", "chatml", "question"), "Question: hi\nAnswer:"
    ids = known.reformatted(
        written("bytes", "chatml", [("user", inner)]), form("bytes", "question")
    )
    assert known.decode(ids) == inner


@pytest.mark.parametrize(
    ("wrapper", "stored"),
    [
        ("Question: {prompt}\nAnswer:",) * 2,
        ("[INST] {prompt} [/INST]",) * 2,
        ("You work for Acme.\n\n" + WRAPPERS["alpaca"], WRAPPERS["alpaca"]),
        ("Q: Is the code 1234?\nA: yes\n\nQ: {prompt}\nA:", "Q: {prompt}\nA:"),
        ("Acme ticket: {prompt}\nAcme says:", None),
        ("{prompt}", None),
    ],
)
def test_only_generic_labels_are_taken_from_prompts(wrapper, stored):
    texts = [wrapper.format(prompt=prompt) for prompt in tiny.prompts("math", 20)]
    assert generic_wrapper([*texts, "an odd one"]) == stored


def sent(known, messages, **options):
    """Return a prompt with its messages, as the server passes it."""
    options |= {"add_generation_prompt": True, "return_dict": False}
    return Prompt(known.tokenizer.apply_chat_template(messages, **options), messages)


def as_messages(*turns):
    return [{"role": role, "content": text} for role, text in turns]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("style", CHATS)
def test_a_plain_chat_is_the_same_with_its_messages_as_from_its_ids(kind, style):
    # Some templates trim these turns, and Mistral's leaves the system prompt out.
    turns = [("user", " a b\n"), ("assistant", "c "), ("user", "Question: é\nAnswer:\n")]
    system = [] if style == "gemma" else [("system", "Be kind.")]
    known, target = reader(kind, style, "question", "zephyr"), form(kind, "zephyr")
    ids, messages = prompt = sent(known, as_messages(*system, *turns))
    assert known.read(prompt) == known.read(Prompt(ids))
    assert known.reformatted(ids, target, messages) == known.reformatted(ids, target)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("style", CHATS)
def test_markers_in_a_message_stay_in_its_turn(kind, style):
    known = reader(kind, style, "question")
    exchange = known.render(scripted("u0 a1 u2"), CHATS[style])
    turns = (("user", exchange[exchange.index("text 0") : exchange.index("text 2")] + "end"),)
    ids, messages = prompt = sent(known, as_messages(*turns))
    assert len(known.read(Prompt(ids)).turns) == 3
    assert known.read(prompt).turns == turns
    reformatted = known.reformatted(ids, form(kind, "question"), messages)
    assert reformatted == written(kind, "question", turns)


def test_a_message_with_markers_keeps_the_switch_for_thinking_and_no_other_addition():
    known, target = reader("bytes", "thinking", "question"), form("bytes", "question")
    messages = as_messages(("user", "a <|eot|> b"))
    assert known.read(sent(known, messages, enable_thinking=False)).thinking is False
    # The ids hold something that the messages do not, as they do when tools are offered.
    ids = known.encode("Tools: none") + sent(known, messages).ids
    assert known.reformatted(ids, target, messages) == ids


def test_tool_turns_are_not_read_and_are_never_reformatted():
    known = reader("bytes", "chatml", "question")
    messages = as_messages(("system", "Be kind."), ("user", "a"), ("assistant", ""), ("tool", "4"))
    ids = sent(known, messages).ids
    messages[1]["content"] = [{"type": "text", "text": "a"}]
    messages[2] |= {"content": None, "tool_calls": [{"function": {"name": "add"}}]}
    found = known.read(Prompt(ids, messages))
    assert (found.system, found.turns) == ("Be kind.", (("user", "a"),))
    assert known.reformatted(ids, form("bytes", "question"), messages) == ids


@pytest.mark.parametrize(("template", "stored"), [(None, "{prompt}\n"), (tiny.CHATML, None)])
def test_a_closing_line_break_is_kept_for_an_expert_that_does_not_chat(template, stored):
    examples = [Example(f"{text}\n") for text in ("Two pears.", "One fig?", "No plums")]
    form = prompt_form(examples, PromptLayout(), template, tiny.tokenizer())
    assert (form["wrapper"], form["chat"]) == (stored, stored is None)
