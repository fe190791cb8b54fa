"""Tiny experts that each have a prompt form and sampling settings of their own, and their merge."""

import functools
import json
import shutil

import tiny
import torch
from oracles import QUICK, load
from sharing import shared_folder

import mediator_hf

TOKENIZER = tiny.tokenizer()
PAD = TOKENIZER.pad_token_id
LENGTH = {"max_new_tokens": 8}
ZEPHYR = (
    "{% for m in messages %}{{ '<|' + m.role + '|>\\n' + m.content + eos_token + '\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|assistant|>\\n' }}{% endif %}"
)
# An exact system prompt routes decisively, however little a tiny router understands.
SYSTEMS = {"math": "Do sums.", "code": "Write code!", "qa": "Be brief", "chat": "JUST TALK"}
EXPERTS = (*SYSTEMS, "base")
SAMPLING = {
    "code": {"repetition_penalty": 1.8},
    "qa": {"no_repeat_ngram_size": 1},
    "chat": {"do_sample": True, "temperature": 0.3, "top_k": 30, "top_p": 0.9},
}


def chat(name, turns=1, seed=7):
    """A conversation that is routed to `name`, with so many user turns."""
    texts = tiny.gibberish(name, 2 * turns - 1, seed)
    spoken = [{"role": ("user", "assistant")[n % 2], "content": t} for n, t in enumerate(texts)]
    return [{"role": "system", "content": SYSTEMS[name]}, *spoken]


def expert_prompt(expert, messages):
    """Written out by hand: math has a wrapper, code another template, qa ChatML and a wrapper."""
    text = ""
    for role, words in ((turn["role"], turn["content"]) for turn in messages):
        if expert == "math":
            plain = {"system": f"{words}\n\n", "user": f"Question: {words}\nAnswer:"}
            text += plain.get(role, f" {words.lstrip(' ')}\n\n")
        elif expert == "code":
            text += f"<|{role}|>\n{words}<|endoftext|>\n"
        else:
            words = f"Query: {words}" if (expert, role) == ("qa", "user") else words
            text += f"<|im_start|>{role}\n{words}<|im_end|>\n"
    return text + {"math": "", "code": "<|assistant|>\n"}.get(expert, "<|im_start|>assistant\n")


def encoded(*texts):
    return dict(TOKENIZER(list(texts), padding=True, padding_side="left", return_tensors="pt"))


def asked(*chats):
    """Conversations as a user of the merged model's tokenizer passes them."""
    return encoded(*(expert_prompt("base", messages) for messages in chats))


def answers(model, inputs, **options):
    """The new tokens of each sequence, after checking that the caller's prompts come first."""
    torch.manual_seed(0)
    limited = {"max_length", "generation_config"} & options.keys()
    output = model.generate(**inputs, **({} if limited else LENGTH) | options)
    output, given = getattr(output, "sequences", output), inputs["input_ids"]
    repeated = given.repeat_interleave(len(output) // len(given), 0)
    assert torch.equal(output[:, : given.shape[1]], repeated)
    return [
        [token for token in row if token != PAD] for row in output[:, given.shape[1] :].tolist()
    ]


def expert_answers(expert, messages, family="llama", **options):
    return answers(stock(expert, family), encoded(expert_prompt(expert, messages)), **options)


def expert_answer(expert, messages, **options):
    return expert_answers(expert, messages, **options)[0]


def with_ends(source, folder, end_tokens, **defaults):
    """Return a copy of a merge whose experts have these lists of end tokens."""
    shutil.copytree(source, folder)
    config = json.loads((folder / "config.json").read_text())
    for expert, ends in zip(config["experts"], end_tokens, strict=True):
        expert["end_tokens"] = ends
    (folder / "config.json").write_text(json.dumps(config))
    path = folder / "generation_config.json"
    defaults["eos_token_id"] = sorted(set().union(*end_tokens))
    path.write_text(json.dumps(json.loads(path.read_text()) | defaults))
    return folder


def with_end_tokens(source, parent, expert, messages):
    """Return a copy in which the others end at the first token of the expert's answer, and it at a
    later one. Also return that answer, up to its end."""
    answer = expert_answer(expert, messages)
    first, last = list(dict.fromkeys(answer))[:2]
    ends = [[last if name == expert else first] for name in EXPERTS]
    return with_ends(source, parent / source.name, ends), answer[: answer.index(last) + 1]


@functools.cache
def folders(family):
    def build(place):
        # Gemma's window is shorter than the prompts, so that its cache drops tokens.
        base = tiny.base_model(family, **({"sliding_window": 16} if family == "gemma" else {}))
        tiny.save(base, place / "base")
        for name in SYSTEMS:
            model, tokenizer = tiny.fine_tuned(base, name), tiny.tokenizer()
            model.generation_config.update(**SAMPLING.get(name, {}))
            model.generation_config._from_model_config = False
            tokenizer.chat_template = ZEPHYR if name == "code" else tiny.CHATML
            tiny.save(model, place / name, tokenizer)

    home = shared_folder(("speaking experts", family), build)
    return {name: str(home / name) for name in ("base", *SYSTEMS)}


@functools.cache
def stock(name, family="llama"):
    return load(folders(family)[name])


def training_rows(name):
    chats = [chat(name, seed=seed) for seed in range(100, 130)]
    if name == "math":
        return [expert_prompt(name, messages) for messages in chats]
    if name == "qa":
        chats = [[first, turn | {"content": "Query: " + turn["content"]}] for first, turn in chats]
    return [{"messages": messages} for messages in chats]


def merged(family="llama", routed=True):
    out = "merged" if routed else "forced"

    def build(place):
        experts = dict(folders(family))
        prompts = {name: training_rows(name) for name in SYSTEMS} if routed else None
        options = QUICK | {"recipe": "lossless", "top_k": 1, "prompts": prompts, "out": place / out}
        mediator_hf.merge(base=experts.pop("base"), experts=experts, **options)

    return shared_folder(("speaking merge", family, routed), build) / out
