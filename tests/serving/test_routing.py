"""A reply says how it was routed, and no route leaves the experts that are allowed."""

import json
import time
from contextlib import closing
from http.client import HTTPConnection
from urllib.parse import unquote

import mixes
import openai
import pytest
import speaking
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from oracles import load
from servers import CHAT, MATH, chat_body, connect, expert_text, fetch, in_process, routed, served

from mediator_hf.runtime.conversations import Prompt
from mediator_hf.runtime.errors import OptionError
from mediator_hf.serving.allowed import Allowed
from mediator_hf.serving.api.access import Access
from mediator_hf.serving.api.keys import LimitedKey

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")
UNSURE = [{"role": "user", "content": "12+3 (aei) ABC"}]


@pytest.mark.parametrize("messages", [MATH, UNSURE])
def test_a_route_is_the_models_own_wherever_it_is_shown(client, model, messages):
    expected = model.route(**speaking.asked(messages))
    found = routed(client, messages=messages)
    assert (found["expert"], found["topic"]) == (expected.leaders[0], expected.topics[0])
    assert found["confidence"] == pytest.approx(expected.confidences[0], abs=1e-4)
    assert found["reason"]["read"] == expected.reasons[0].read
    assert routed(client, prompt=speaking.expert_prompt("base", messages)) == found
    assert routed(client, input=messages) == found
    create = client.chat.completions.with_raw_response.create
    for stream in (False, True):
        options = {"stream": stream, "max_tokens": 2, "extra_body": {"explain_route": True}}
        raw = create(model="merged", messages=messages, **options)
        for part in raw.parse() if stream else [raw.parse()]:
            for name in ("expert", "route", "confidence", "reason", "system_fingerprint"):
                assert getattr(part, name) == found[name]
        assert unquote(raw.headers["x-mediator-expert"]) == found["expert"]
        assert json.loads(raw.headers["x-mediator-route"]) == found["route"]
        assert float(raw.headers["x-mediator-confidence"]) == found["confidence"]
        assert raw.headers["x-mediator-fingerprint"] == found["system_fingerprint"]


def test_a_forced_route_has_no_confidence_and_a_reply_no_reason_unless_asked(client):
    found = routed(client, messages=MATH, route="code")
    assert (found["topic"], found["confidence"], found["reason"]) == ("code", None, None)
    assert "reason" not in json.loads(fetch(client, CHAT, chat_body())[1])
    with pytest.raises(openai.BadRequestError, match="needs `messages`"):
        routed(client)


def test_a_router_of_tokens_also_says_what_it_read(tiny_merge):
    model, text = load(tiny_merge("paper")), tiny.prompts("code")[0]
    model.set_tokenizer(speaking.TOKENIZER)
    with in_process(model) as client:
        assert routed(client, prompt=text)["reason"]["read"] == text


def test_a_request_gets_the_likeliest_expert_that_it_allows(client, model):
    chances = model.route(**speaking.asked(MATH)).probabilities[0].tolist()
    best = max(["code", "qa"], key=lambda name: chances[speaking.EXPERTS.index(name)])
    found = routed(client, messages=MATH, experts=["code", "qa"])
    assert found["route"] == {best: 1} and found["confidence"] < 0.01
    assert served(client, MATH, extra_body={"experts": ["code", "qa"]}) == expert_text(best, MATH)
    for fields in ({"route": "math"}, {"model": "math"}, {"experts": ["poet"]}, {"experts": []}):
        with pytest.raises(openai.BadRequestError) as caught:
            routed(client, messages=MATH, **{"experts": ["qa"]} | fields)
        assert caught.value.message.count(next(iter(fields)))


@pytest.fixture(scope="module")
def tuned_routes():
    model = load(mixes.tuned(), fallback_blend={"math": 1, "qa": 1}, top_k=3, temperature=50)
    texts = [tiny.prompts(topic, 1, seed=9)[0] for topic in model.config.topic_names]
    prompts = [Prompt(speaking.TOKENIZER.encode(text)) for text in (*texts, "12+3 (aei) []")]
    return model.config, [model.route_prompts([prompt]) for prompt in prompts]


@settings(derandomize=True, deadline=None, max_examples=30)
@given(st.sets(st.sampled_from(["math", "code", "qa", "base"]), min_size=1))
def test_no_blend_or_mix_brings_in_another_expert(tuned_routes, experts):
    config, routes = tuned_routes
    others = [at for at, name in enumerate(config.expert_names) if name not in experts]
    for route in routes:
        narrowed = Allowed(config, experts).narrowed(route)
        assert narrowed.leaders[0] in experts and narrowed.coefficients.any()
        assert not narrowed.coefficients[..., others].any()
        if route.leaders[0] in experts and not route.coefficients[..., others].any():
            assert torch.equal(narrowed.coefficients, route.coefficients)


def test_a_limited_key_neither_uses_nor_learns_of_other_experts(client, monkeypatch):
    access = Access(keys=("main",), limited=(LimitedKey("app", "secret", ("qa", "base")),))
    monkeypatch.setattr(client.app, "access", access)
    with connect(client.base_url.port, "secret") as limited:
        assert [model.id for model in limited.models.list()] == ["merged", "qa", "base"]
        assert "math" not in json.dumps(routed(limited, messages=MATH))
        assert served(limited, MATH, "qa") == expert_text("qa", MATH)
        for name in ("math", "poet"):
            asked = [{"model": name}, {"route": {"qa": 1, name: 0}}, {"experts": [name]}]
            asked += [{"route": f"topic:{name}"}, {"generation_config": f'{{"route": "{name}"}}'}]
            for fields in asked:
                with pytest.raises(openai.PermissionDeniedError, match=r"allowed: qa, base\."):
                    routed(limited, messages=MATH, **fields)
    statuses = [
        fetch(client, "/metrics", Authorization=f"Bearer {k}")[0] for k in ("secret", "main")
    ]
    assert statuses == [403, 200]


def test_a_key_that_is_withdrawn_during_an_upload_does_not_lose_its_limit(client, monkeypatch):
    access = Access(keys=("main",), limited=(LimitedKey("app", "secret", ("qa",)),))
    monkeypatch.setattr(client.app, "access", access)
    body = json.dumps({"messages": MATH, "model": "math"}).encode()

    def upload():
        yield body[:1]
        while not client.app.admission.requests:
            time.sleep(0.01)
        client.app.access = Access(keys=("main",))
        yield body[1:]

    with closing(HTTPConnection("127.0.0.1", client.base_url.port)) as connection:
        connection.request("POST", "/v1/route", upload(), {"Authorization": "Bearer secret"})
        assert connection.getresponse().status == 401


@pytest.mark.parametrize("route", [{}, {"qa": 0}, {"qa": -1}, "", "topic:"])
def test_a_bad_route_does_not_show_a_limited_key_the_other_experts(model, route):
    with pytest.raises(OptionError) as caught:
        Allowed(model.config, ["qa"]).forced(route)
    assert "math" not in str(caught.value)
