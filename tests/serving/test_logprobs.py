"""Log-probabilities are the stock fine-tunes' own, and lm-eval gets its usual scores."""

import openai
import pytest
import speaking
import tiny
import torch
from openai.types import Completion
from openai.types.chat import ChatCompletion
from openai.types.responses import Response
from servers import MATH, configured, expert_text

from mediator_hf.serving.engines.transformers import scoring

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")
TOKENIZER = speaking.TOKENIZER
PROMPT = speaking.expert_prompt("math", MATH)
# Bare sentences, which are routed apart, and then a chat with its answer.
SENTENCES = " ".join(f"{tiny.prompts(name)[0]}." for name in ("qa", "chat", "math", "qa"))
TEXTS = [SENTENCES, speaking.expert_prompt("base", speaking.chat("code")) + "é 12+3", "a"]


def near(values):
    return pytest.approx(values, abs=1e-3)


@torch.no_grad()
def logprobs_of(model, ids, **options):
    """Return the distribution of each token but the first, and the token's entry in it."""
    rows = model(torch.tensor([ids[:-1]]), **options).logits[0].log_softmax(-1)
    return rows, rows[range(len(rows)), ids[1:]].tolist()


@pytest.mark.parametrize("settings", [{}, {"max_time": 600}], ids=["batched", "alone"])
@pytest.mark.parametrize("stream", [False, True])
def test_a_chats_scores_come_before_any_setting(client, stream, settings):
    chosen = {"do_sample": True, "temperature": 2.0, "top_k": 5, "repetition_penalty": 1.5}
    prompt, written = TOKENIZER.encode(PROMPT), speaking.expert_answer("math", MATH, **chosen)
    rows, expected = logprobs_of(speaking.stock("math"), prompt + written)
    options = {"logprobs": True, "top_logprobs": 3, "seed": 0, "max_tokens": 8, "stream": stream}
    reply = client.chat.completions.create(
        model="merged", messages=MATH, **options, **configured(**chosen, **settings)
    )
    parts = reply if stream else [ChatCompletion.model_validate(reply.to_dict())]
    entries = [e for p in parts if p.choices[0].logprobs for e in p.choices[0].logprobs.content]
    assert [entry.logprob for entry in entries] == near(expected[-8:])
    spelt = b"".join(bytes(entry.bytes) for entry in entries)
    assert spelt.decode(errors="replace") == TOKENIZER.decode(written)
    for entry, row in zip(entries, rows[-8:], strict=True):
        assert [top.logprob for top in entry.top_logprobs] == near(row.topk(3).values.tolist())


def test_a_response_has_the_scores_of_a_chat(client):
    options = {"model": "merged", "top_logprobs": 2}
    chat = client.chat.completions.create(messages=MATH, logprobs=True, max_tokens=6, **options)
    expected = [entry.logprob for entry in chat.choices[0].logprobs.content]
    options |= {"input": MATH, "max_output_tokens": 6, "include": ["message.output_text.logprobs"]}
    whole = Response.model_validate(client.responses.create(**options).to_dict())
    assert [entry.logprob for entry in whole.output[0].content[0].logprobs] == near(expected)
    events = client.responses.create(**options, stream=True)
    deltas = [event for event in events if event.type == "response.output_text.delta"]
    assert [entry.logprob for delta in deltas for entry in delta.logprobs] == near(expected)


@pytest.mark.parametrize("most_logits", [2**27, 7 * 320], ids=["one pass", "several"])
def test_an_echoed_prompt_is_scored_as_forward_scores_it(client, model, monkeypatch, most_logits):
    monkeypatch.setattr(scoring, "MOST_LOGITS", most_logits)
    options = {"prompt": TEXTS, "echo": True, "logprobs": 2, "max_tokens": 0}
    routed = client.completions.create(model="merged", **options)
    forced = client.completions.create(model="math", **options)
    limited = client.completions.create(model="merged", **options, extra_body={"experts": ["math"]})
    assert routed.usage.completion_tokens == 0 and [c.text for c in routed.choices] == TEXTS
    for reply, oracle in (
        (routed, model),
        *((r, speaking.stock("math")) for r in (forced, limited)),
    ):
        for text, choice in zip(TEXTS[:2], reply.choices, strict=False):
            rows, expected = logprobs_of(oracle, TOKENIZER.encode(text))
            first, *found = choice.logprobs.token_logprobs
            assert first is None and found == near(expected)
            best = [max(top.values()) for top in choice.logprobs.top_logprobs[1:]]
            assert best == near(rows.amax(1).tolist())
        assert reply.choices[2].logprobs.token_logprobs == [None]


def test_no_continuation_chooses_the_experts_that_score_its_context(client):
    options = {"model": "merged", "echo": True, "logprobs": 0, "max_tokens": 1}
    context = TOKENIZER.encode(tiny.prompts("qa")[0] + ". ")
    endings = [" ".join(tiny.prompts(name, 4)) for name in speaking.SYSTEMS]
    prompts = [context + TOKENIZER.encode(ending) for ending in endings]
    choices = client.completions.create(prompt=prompts, **options).choices
    assert len({choice.expert for choice in choices}) > 1
    first, *others = (choice.logprobs.token_logprobs[1 : len(context)] for choice in choices)
    assert others == [near(first)] * 3


def test_a_completions_tokens_spell_its_text_and_count_its_end(client):
    letters = dict.fromkeys(TOKENIZER.encode("xyz"), 50)
    options = {"model": "base", "prompt": "12 é<|im_end|>", "logprobs": 1, "max_tokens": 5}
    [choice] = client.completions.create(**options, echo=True, logit_bias=letters).choices
    assert (
        choice.text.startswith(options["prompt"]) and len(choice.text) == len(options["prompt"]) + 5
    )
    for token, offset in zip(choice.logprobs.tokens, choice.logprobs.text_offset, strict=True):
        assert choice.text[offset:].startswith("é" if token.startswith("bytes:") else token)
    chunks = client.completions.create(**options, echo=True, logit_bias=letters, stream=True)
    assert [t for c in chunks for t in c.choices[0].logprobs.tokens] == choice.logprobs.tokens
    ended = Completion.model_validate(
        client.completions.create(**options, logit_bias={0: 99}).to_dict()
    )
    assert (ended.choices[0].text, ended.choices[0].logprobs.tokens) == ("", [tiny.EOS])
    echoed = client.completions.create(model="math", prompt=PROMPT, echo=True, max_tokens=12)
    assert echoed.choices[0].text == PROMPT + expert_text("math", MATH)
    with pytest.raises(openai.BadRequestError, match="logprobs: It cannot be used with num_beams"):
        client.completions.create(**options, **configured(num_beams=2))
    with pytest.raises(openai.BadRequestError, match="logprobs: The prompts would have 1075200"):
        client.completions.create(model="base", prompt=[5] * 400, echo=True, logprobs=20, n=128)


def test_no_token_of_bare_text_is_scored_under_a_route_that_has_read_it(client, monkeypatch):
    def scores(ids):
        options = {"echo": True, "logprobs": 0, "max_tokens": 0}
        reply = client.completions.create(model="merged", prompt=ids, **options)
        return reply.choices[0].logprobs.token_logprobs[1:]

    ids = TOKENIZER.encode(SENTENCES)
    whole = scores(ids)
    for kept in (len(ids) // 3, 2 * len(ids) // 3):
        other = (ids[:kept] + TOKENIZER.encode("12+3=15 " * len(ids)))[: len(ids)]
        assert scores(other)[: kept - 1] == near(whole[: kept - 1])
    monkeypatch.setattr("mediator_hf.runtime.scoring.SPANS_AT_ONCE", 2)
    assert scores(ids) == near(whole)


@pytest.mark.parametrize("limit", ["TURNS", "SENTENCES"])
def test_a_text_with_too_many_routes_to_find_is_refused(client, monkeypatch, limit):
    monkeypatch.setattr(f"mediator_hf.serving.choosing.MAX_SCORED_{limit}", 1)
    chat = speaking.expert_prompt("base", speaking.chat("code", turns=3))
    options = {"prompt": chat if limit == "TURNS" else SENTENCES, "echo": True, "logprobs": 0}
    with pytest.raises(openai.BadRequestError, match=f"may have 1 {limit.lower()}"):
        client.completions.create(model="merged", max_tokens=0, **options)
    assert client.completions.create(model="code", max_tokens=0, **options).choices[0].logprobs


def test_lm_eval_gets_the_same_scores_through_the_server_as_in_process(client, model):
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM
    from lm_eval.models.openai_completions import LocalCompletionsAPI

    from mediator_hf.evaluation.harness import MediatorLM

    options = {"tokenizer": str(speaking.merged()), "max_length": 512, "batch_size": 3}
    url = f"{client.base_url}completions"
    remote = LocalCompletionsAPI(url, "huggingface", model="merged", **options)
    local = HFLM(model, backend="causal", **options)
    contexts = [speaking.expert_prompt("base", speaking.chat(name)) for name in ("math", "code")]
    greedy = TOKENIZER.decode(speaking.answers(model, speaking.encoded("12+"), max_new_tokens=1)[0])
    pairs = [(c, end) for c in (*contexts, SENTENCES, "") for end in ("12", f" {SENTENCES}")]
    work = {
        "loglikelihood": [*pairs, ("12+", greedy)],
        "loglikelihood_rolling": [(SENTENCES,)],
        "generate_until": [(text, {"until": ["\n"], "max_gen_toks": 6}) for text in contexts],
    }
    for kind, arguments in work.items():
        asked = [Instance(kind, {}, args, index) for index, args in enumerate(arguments)]
        found, expected = (getattr(lm, kind)(asked) for lm in (remote, local))
        if kind == "loglikelihood":
            expected = [(near(total), is_greedy) for total, is_greedy in expected]
        assert found == (near(expected) if "rolling" in kind else expected)
    # A template marks where the context ends, so `--model mediator` then agrees too.
    asked = [Instance("loglikelihood", {}, args, at) for at, args in enumerate(pairs[:4])]
    expected = MediatorLM(model, backend="causal", **options).loglikelihood(asked)
    assert remote.loglikelihood(asked) == [(near(total), greedy) for total, greedy in expected]
