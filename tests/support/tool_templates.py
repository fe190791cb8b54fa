"""Small chat templates that write tools in the ways that well-known families do."""

import functools

import transformers
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers

from mediator_hf.routing.forms import PLAIN_CHAT, PLAIN_LABELS, transcript_template

# As in the real tokenizers, the markers of Qwen's tools and of DeepSeek's turns are not special.
SPECIALS = [
    *("<s>", "</s>", "<|im_start|>", "<|im_end|>", "<|head|>", "<|/head|>", "<|eot|>", "<|end|>"),
    *("[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]", "[TOOL_CALLS]"),
    *("[TOOL_RESULTS]", "[/TOOL_RESULTS]", "<|start|>", "<|message|>", "<|channel|>", "<|call|>"),
    *("<|user|>", "<|assistant|>", "<|system|>", "<|tool|>", "<turn>", "</turn>"),
]
SPLIT = (
    "{% set has = messages[0].role in ('system', 'developer') %}"
    "{% set rest = messages[1:] if has else messages %}"
    "{% set system = messages[0].content if has else '' %}"
)


def template(head, user, answer, call, result, prompt):
    """Assemble a template. Each `call` is written for the function `f`, after the turn's words."""
    return (
        f"{SPLIT}{head}{{% for m in rest %}}{{% set text = m.content or '' %}}"
        "{% set first = loop.first or loop.previtem.role != m.role %}"
        "{% set last = loop.last or loop.nextitem.role != m.role %}"
        f"{{% if m.role == 'user' %}}{user}{{% elif m.role == 'tool' %}}{result}"
        f"{{% elif m.tool_calls %}}{call}{{% elif m.role == 'assistant' %}}{answer}{{% endif %}}"
        f"{{% endfor %}}{{% if add_generation_prompt %}}{prompt}{{% endif %}}"
    ).replace("\n", "{{ '\\n' }}")


def calls(body):
    return f"{{% for c in m.tool_calls %}}{{% set f = c.function %}}{body}{{% endfor %}}"


def when(condition, body, otherwise=""):
    return f"{{% if {condition} %}}{body}{{% else %}}{otherwise}{{% endif %}}"


def schemas(body):
    return f"{{% for t in tools or [] %}}{body}{{% endfor %}}"


def chatml(role, body="{{ text }}"):
    return f"<|im_start|>{role}\n{body}<|im_end|>\n"


def headed(role, body="{{ text | trim }}"):
    return f"<|head|>{role}<|/head|>\n\n{body}<|eot|>"


def harmony(header, body="{{ text }}", end="<|end|>"):
    return f"<|start|>{header}<|message|>{body}{end}"


def by_role(turn, head, call, result, prompt):
    return template(head, turn("user"), turn("assistant"), call, result, prompt)


AS_JSON = '{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}'
TAGGED_CALLS = chatml("assistant", "{{ text }}" + calls(f"\n<tool_call>\n{AS_JSON}\n</tool_call>"))
LISTED = "# Tools\n\n<tools>" + schemas("\n{{ t | tojson }}") + "\n</tools>\n\nCall them as JSON."
OWN_SYSTEM = when("has", chatml("system", "{{ system }}"))
INDENTED = "Call one of these.\n\n" + schemas("{{ t | tojson(indent=4) }}\n\n")
ASSISTANT = "<|im_start|>assistant\n"


def tagged_results(role):
    tagged = "\n<tool_response>\n{{ text }}\n</tool_response>"
    return when("first", f"<|im_start|>{role}") + tagged + when("last", "<|im_end|>\n")


def qwen(head):
    return by_role(chatml, head, TAGGED_CALLS, tagged_results("user"), ASSISTANT)


def llama(in_user):
    """Llama 3 leaves out the words of a turn that calls a tool, and gives a call no marker."""
    head = when("tools", "Environment: ipython\n") + "Today: {{ strftime_now('%d %b') }}\n\n"
    head += when(f"tools and not {in_user}", INDENTED) + "{{ system | trim }}"
    asked = when(f"tools and {in_user} and loop.first", INDENTED) + "{{ text | trim }}"
    return template(
        "<s>" + headed("system", head),
        headed("user", asked),
        headed("assistant"),
        headed("assistant", calls(AS_JSON.replace('"arguments"', '"parameters"'))),
        headed("ipython", "{{ text | tojson }}"),
        "<|head|>assistant<|/head|>\n\n",
    )


def cohere(role, body="{{ text | trim }}"):
    return f"<|start|><|{role}|>{body}<|eot|>"


def gemma(role, body="{{ text | trim }}"):
    return f"<turn>{role.replace('assistant', 'model')}\n{body}</turn>\n"


def granite(role, body="{{ text }}"):
    return f"<|head|>{role}<|/head|>{body}</s>\n"


def phi(role):
    return f"<|{role}|>{{{{ text }}}}<|end|>"


COHERE = "<|start|><|assistant|>"
# Each of these shows where a result starts and ends.
MARKED = {
    "qwen 2.5": qwen(
        chatml("system", "{{ system or 'You are Tiny.' }}" + when("tools", "\n\n" + LISTED))
    ),
    "qwen 3": qwen(
        when("tools", chatml("system", when("has", "{{ system }}\n\n") + LISTED), OWN_SYSTEM)
    ),
    "hermes": {
        "default": by_role(chatml, OWN_SYSTEM, chatml("assistant"), chatml("tool"), ASSISTANT),
        "tool_use": by_role(
            chatml,
            chatml("system", "You call functions. " + LISTED) + OWN_SYSTEM,
            TAGGED_CALLS,
            tagged_results("tool"),
            ASSISTANT,
        ),
    },
    "llama 3, in the user's turn": llama("(tools_in_user_message is not false)"),
    "llama 3, in the system's": llama("false"),
    "mistral": template(
        "<s>{% set asked = rest | selectattr('role', 'eq', 'user') | list %}",
        when("tools and m == asked[-1]", "[AVAILABLE_TOOLS]{{ tools | tojson }}[/AVAILABLE_TOOLS]")
        + "[INST]{{ text }}[/INST]",
        "{{ text }}</s>",
        "[TOOL_CALLS][" + calls(AS_JSON + when("not loop.last", ", ")) + "]</s>",
        '[TOOL_RESULTS]{"content": {{ text }}, "call_id": "{{ m.tool_call_id }}"}[/TOOL_RESULTS]',
        "",
    ),
    "granite": by_role(
        granite,
        granite("system", "{{ system or ('You have tools.' if tools else 'You help.') }}")
        + when("tools", granite("available_tools", "{{ tools | tojson(indent=4) }}")),
        granite("assistant"),
        granite("tool"),
        "<|head|>assistant<|/head|>",
    ),
    "command r": {
        "default": by_role(cohere, when("has", cohere("system", "{{ system }}")), "", "", COHERE),
        "tool_use": by_role(
            cohere,
            cohere(
                "system",
                "# Rules\nBe safe.\n\n# Preamble\n{{ system or 'You help.' }}\n\n## Tools\n"
                + schemas('\ndef {{ t.function.name }}():\n  """{{ t.function.description }}"""'),
            ),
            cohere("assistant", "{{ text }}\nAction:\n```json\n" + calls(AS_JSON) + "```"),
            cohere("system", "<results>\n{{ text }}</results>"),
            cohere("system", "Write 'Action:' and a list.") + COHERE,
        ),
    },
    "deepseek": template(
        "<s>{{ system }}",
        "<User>{{ text }}",
        "{{ '' if loop.previtem.role == 'tool' else '<Assistant>' }}{{ text }}</s>",
        "{{ '' if loop.previtem.role == 'tool' else '<Assistant>' }}{{ text }}<calls>"
        + calls("<call>{{ f.name }}<sep>{{ f.arguments | tojson }}</call>")
        + "</calls></s>",
        when("first", "<outputs>") + "<output>{{ text }}</output>" + when("last", "</outputs>"),
        "{{ '' if messages[-1].role == 'tool' else '<Assistant>' }}",
    ),
    "harmony": template(
        harmony("system", "Reasoning: {{ effort or 'low' }}" + when("tools", "\nCall functions."))
        + when(
            "has or tools",
            harmony(
                "developer",
                when("has", "# Instructions\n\n{{ system }}\n\n")
                + when(
                    "tools",
                    "# Tools\n\nnamespace functions { \n"
                    + schemas("// {{ t.function.description }}\ntype {{ t.function.name }};\n")
                    + "} // namespace functions",
                ),
            ),
        ),
        harmony("user"),
        harmony("assistant<|channel|>final"),
        calls(
            harmony(
                "assistant to=functions.{{ f.name }}<|channel|>commentary json",
                "{{ f.arguments | tojson }}",
                "<|call|>",
            )
        ),
        harmony("functions.{{ m.name }} to=assistant<|channel|>commentary", "{{ text | tojson }}"),
        "<|start|>assistant",
    ),
    "gemma": by_role(
        gemma,
        when(
            "has or tools",
            gemma("system", "{{ system }}" + schemas("<tool>{{ t.function.name }}</tool>")),
        ),
        gemma(
            "assistant", "{{ text }}" + calls("```tool_code\n{{ f.name }}({{ f.arguments }})```")
        ),
        gemma("user", "```tool_output\n{{ text }}\n```"),
        "<turn>model\n",
    ),
    "phi": by_role(
        phi,
        when("has", "<|system|>{{ system }}<|end|>"),
        phi("assistant"),
        phi("tool"),
        "<|assistant|>",
    ),
    "chatml": "{% for m in messages %}"
    + chatml("{{ m.role }}", "{{ m.content or '' }}")
    + "{% endfor %}"
    + when("add_generation_prompt", ASSISTANT),
    "only the call is marked": by_role(chatml, OWN_SYSTEM, TAGGED_CALLS, chatml("user"), ASSISTANT),
}
# These write a result like an answer, or leave it out.
UNMARKED = {
    "supplied transcript": transcript_template(PLAIN_CHAT, "<s>", PLAIN_LABELS),
    "wrapper's transcript": transcript_template("Question: {prompt}\nAnswer:"),
    "no results": by_role(chatml, OWN_SYSTEM, chatml("assistant"), "", ASSISTANT),
}
LIKE_A_USER = by_role(chatml, OWN_SYSTEM, chatml("assistant"), chatml("user"), ASSISTANT)
TEMPLATES = MARKED | UNMARKED | {"like a user": LIKE_A_USER}


@functools.cache
def tokenizer(style, spaced=False):
    """Return a tokenizer of single bytes. A `spaced` one adds a space after each special token."""
    if spaced:
        pieces = ["▁", *map(chr, range(33, 127)), *(f"<0x{byte:02X}>" for byte in range(256))]
        core = Tokenizer(models.BPE({p: n for n, p in enumerate(pieces)}, [], byte_fallback=True))
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        core.normalizer = normalizers.Sequence(steps)
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        core.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=1)])
    else:
        pieces = sorted(pre_tokenizers.ByteLevel.alphabet())
        core = Tokenizer(models.BPE({piece: n for n, piece in enumerate(pieces)}, []))
        core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        core.decoder = decoders.ByteLevel()
    core.add_special_tokens(SPECIALS)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATES[style]
    )
