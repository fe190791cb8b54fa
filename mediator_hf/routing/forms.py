"""Work out the form of each expert's training prompts, and which of that may be published."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from os.path import commonprefix
from typing import Any

from mediator_hf.job.context import Job
from mediator_hf.options import BASE_NAME, MergeOptions
from mediator_hf.prompts import Example
from mediator_hf.prompts.source import PromptLayout
from mediator_hf.repository.chat_templates import default_template
from mediator_hf.runtime.conversations import PLACEHOLDER, PromptForm

Forms = dict[str, PromptForm | None]

# A few odd prompts must not hide a wrapper.
WRAPPED_SHARE = 0.9
# A wrapper that the user did not give as --template is stored only if it says nothing but these.
GENERIC_WORDS = (
    "question|answer|q|a|instruction|input|output|response|prompt|problem|solution|task|request"
    "|reply|query|user|human|customer|assistant|agent|bot|ai|inst"
)
_LABEL = rf"(?:[#*]{{0,4}} ?(?:{GENERIC_WORDS}) ?:\**|[<\[]\|?/?(?:{GENERIC_WORDS})\|?[>\]])"
GENERIC_OPENING = re.compile(rf"(?:^|(?<=\s))(?=\S){_LABEL}\s{{0,2}}", re.IGNORECASE)
GENERIC_CLOSING = re.compile(rf"(?:\s{{1,3}}{_LABEL}\s{{0,2}}|\n{{1,2}})\Z", re.IGNORECASE)
# A model with no chat template is given this one, so that it can take chat messages at all.
PLAIN_CHAT = f"User: {PLACEHOLDER}\nAssistant:"
# Without these, a greeting would read as the system prompt, and a later system turn as an answer.
PLAIN_LABELS = (
    "{% if message.role == 'system' and not loop.first %}{{ 'System: ' }}"
    "{% elif message.role == 'assistant' and (loop.first or loop.previtem.role != 'user') %}"
    "{{ 'Assistant:' }}{% endif %}"
)


def usual_start(texts: Sequence[str]) -> str:
    """Return the longest start that nearly all texts share."""
    ordered, span = sorted(texts), max(2, round(WRAPPED_SHARE * len(texts)))
    pairs = zip(ordered, ordered[span - 1 :], strict=False)
    return max((commonprefix(pair) for pair in pairs), key=len, default="")


def usual_end(texts: Sequence[str]) -> str:
    return usual_start([text[::-1] for text in texts])[::-1]


def generic_wrapper(texts: Sequence[str]) -> str | None:
    """Return a wrapper of the labels, such as "Question:", that stand nearest to the content.

    A closing line break counts too, since without it an expert may answer nothing.
    """
    openings = GENERIC_OPENING.findall(usual_start(texts))
    closing = GENERIC_CLOSING.search(usual_end(texts))
    if not openings and not closing:
        return None
    return "".join([*openings[-1:], PLACEHOLDER, closing[0] if closing else ""])


def transcript_template(wrapper: str, start: str = "", before_turn: str = "") -> str:
    """Return a chat template that writes each exchange as the wrapper followed by its answer.

    It begins with the text `start`, and runs the Jinja code `before_turn` before each turn.
    """

    def literal(text: str) -> str:
        return json.dumps(text, ensure_ascii=False)

    user = " + message.content + ".join(map(literal, wrapper.split(PLACEHOLDER)))
    gap = "" if wrapper[-1].isspace() else " "
    return (
        f"{{{{ {literal(start)} }}}}{{% for message in messages %}}{before_turn}"
        f"{{% if message.role == 'user' %}}{{{{ {user} }}}}"
        f"{{% elif message.role == 'system' %}}{{{{ message.content + '\\n\\n' }}}}"
        f"{{% else %}}{{{{ {literal(gap)} + message.content.lstrip(' ') + '\\n\\n' }}}}"
        "{% endif %}{% endfor %}"
    )


def start_text(tokenizer: Any) -> str:
    """Return what the tokenizer puts before plain text, which a template must write itself."""
    return tokenizer.bos_token if tokenizer.encode("a")[:1] == [tokenizer.bos_token_id] else ""


def prompt_form(
    examples: Sequence[Example], layout: PromptLayout, chat_template: str | None, tokenizer: Any
) -> PromptForm | None:
    """Return the form of an expert with this chat template. The user's flags are in `layout`."""
    chats = [example.messages for example in examples if example.messages]
    is_chat = 2 * len(chats) > len(examples) if examples else bool(layout.chat)
    if is_chat:
        texts = [turn["content"] for turns in chats for turn in turns if turn["role"] == "user"]
    else:
        texts = [example.prompt for example in examples if example.prompt]
    wrapper = generic_wrapper(texts)
    # In a chat, it is the template that ends a turn.
    if wrapper and wrapper.strip() == PLACEHOLDER and (is_chat or chat_template):
        wrapper = None
    wrapper = layout.template or wrapper
    # Bare prompts for a chat model say what it is asked, not how.
    if is_chat or (chat_template and wrapper is None):
        stored = None if chat_template == default_template(tokenizer) else chat_template
        return {"chat_template": stored, "wrapper": wrapper, "chat": True}
    if not examples and wrapper is None:
        return None
    template = transcript_template(wrapper or PLACEHOLDER, start_text(tokenizer))
    return {"chat_template": template, "wrapper": wrapper, "chat": False}


def commonest_plain_form(forms: Mapping[str, PromptForm | None]) -> PromptForm | None:
    """Return the form for a base with no chat template, which a generic wrapper suits best."""
    plain = [
        form for form in forms.values() if form and not form["chat"] and is_generic(form["wrapper"])
    ]
    counts = Counter(form["wrapper"] for form in plain)
    return max(plain, key=lambda form: counts[form["wrapper"]], default=None)


def is_generic(wrapper: str | None) -> bool:
    """Return whether a wrapper says nothing but labels such as "Question:"."""
    return (
        wrapper is not None
        and generic_wrapper([wrapper.replace(PLACEHOLDER, word) for word in "xy"]) == wrapper
    )


def given_layout(options: MergeOptions, name: str) -> PromptLayout:
    """Return --template and --chat for an expert, if it has prompts or a description."""
    if name != BASE_NAME and (source := options.prompts.get(name)) is not None:
        return source.with_defaults(options)
    return options if name in options.describe else PromptLayout()


def expert_forms(job: Job) -> Forms:
    """Return the form of each expert that a route can name."""
    tokenizer, forms = job.pool.tokenizer, {}
    for name, expert in job.experts.items():
        layout = given_layout(job.options, name)
        # Redaction breaks up what prompts share, so the typed ones are read, for generic labels.
        examples = [] if name == BASE_NAME else job.private_examples.get(name, [])
        forms[name] = prompt_form(examples, layout, expert.chat_template, tokenizer)
    if BASE_NAME in forms:
        forms[BASE_NAME] = forms[BASE_NAME] or commonest_plain_form(forms)
    return forms


def stored_wrappers(forms: Iterable[PromptForm | None]) -> list[str]:
    return [form["wrapper"] for form in forms if form and form["wrapper"]]


def refitted_form(
    stored: PromptForm | None, found: PromptForm | None, layout: PromptLayout
) -> PromptForm | None:
    """Return the form after a refit. Only flags change it, since the weights stay as they were."""
    if stored is None or layout.template or (layout.chat and not stored["chat"]):
        return found
    return stored


def replaced_form(
    stored: PromptForm | None, found: PromptForm | None, has_prompts: bool
) -> PromptForm | None:
    """Return the form for new weights. Without prompts, they bring only their chat template."""
    if stored is None or has_prompts:
        return found
    if stored["chat"] and found is not None:
        return {**found, "wrapper": stored["wrapper"]}
    return stored


def in_words(form: PromptForm) -> str:
    """Describe a form without quoting its wrapper, which may no longer be published."""
    kind = "chat" if form["chat"] else "plain text"
    return f"{kind} in a wrapper" if form["wrapper"] else kind


def supplied_chat_template(tokenizer: Any, forms: Forms) -> str | None:
    """Return a template for a tokenizer with none, if messages could then reach a form."""
    reachable = any(form and (form["wrapper"] or form["chat"]) for form in forms.values())
    if tokenizer.chat_template or not reachable:
        return None
    return transcript_template(PLAIN_CHAT, start_text(tokenizer), PLAIN_LABELS)
