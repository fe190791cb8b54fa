"""The route log is a file of corrections once someone has set a label, and metrics count routes."""

import json
import stat

import forms
import pytest
import speaking
import tiny
from oracles import load
from servers import MATH, Scripted, in_process, metric, routed

import mediator_hf
from mediator_hf.prompts.route_logs import UNLABELLED_START
from mediator_hf.serving.route_log import RouteLog

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")
CALL = {"id": "1", "type": "function", "function": {"name": "stop", "arguments": "{}"}}
USER = {"role": "user", "content": "what time does the shop open in the morning"}
ODD = "a\r\n\x00\x1b[31m\x9b\u2028\u202e é 🦉"
BODIES = [
    {"messages": [USER]},
    {"messages": speaking.chat("code", turns=3)},
    {"input": MATH[1]["content"], "instructions": MATH[0]["content"]},
    {"prompt": tiny.prompts("qa")[0]},
    {"prompt": speaking.TOKENIZER.encode(speaking.expert_prompt("math", MATH))},
    {"messages": [USER, {"role": "assistant", "content": "AB"}], "continue_final_message": True},
    {
        "messages": [USER, {"role": "assistant", "tool_calls": [CALL]}, USER | {"role": "tool"}],
        "tools": forms.TOOLS[1:],
    },
    {"messages": [USER | {"content": ODD}]},
]


@pytest.fixture
def logged(client, tmp_path, monkeypatch):
    monkeypatch.setattr(client.app, "route_log", RouteLog(tmp_path / "routes.jsonl"))
    return tmp_path / "routes.jsonl"


def rows(path):
    return [*map(json.loads, path.read_text().splitlines())]


def test_route_file_finds_the_routes_that_were_logged(client, logged):
    replies = [routed(client, **body) for body in BODIES]
    lines, scores = rows(logged), mediator_hf.score_routes(speaking.merged(), logged)
    for reply, line, row in zip(replies, lines, scores.rows, strict=True):
        assert line["expert"] is row.expert is None
        assert line["routed_to"] == reply["topic"] == row.reason.leader
        assert line["confidence"] == reply["confidence"] == pytest.approx(row.confidence, abs=1e-3)
        assert line["system_fingerprint"] == reply["system_fingerprint"]
    assert lines[-1]["messages"][0]["content"] == ODD
    assert logged.read_text().replace("\n", "").isprintable()
    assert all(line.startswith(UNLABELLED_START) for line in logged.read_text().splitlines())
    assert stat.S_IMODE(logged.stat().st_mode) == 0o600


def test_a_label_in_the_log_corrects_the_router(client, logged, tmp_path):
    for body in BODIES[:2]:
        client.chat.completions.create(model="merged", max_tokens=1, **body)
    first, second = rows(logged)
    assert first["routed_to"] != "qa"
    # As an editor may save it, with no last line break, while the server goes on.
    logged.write_text(f"{json.dumps(first | {'expert': 'qa'})}\n{json.dumps(second)}")
    client.completions.create(model="code", prompt=["a", "b"], n=2, max_tokens=1)
    assert [(row["prompt"], row["confidence"]) for row in rows(logged)[2:]] == [
        ("a", None),
        ("b", None),
    ]
    mediator_hf.refit(speaking.merged(), corrections=logged, out=tmp_path / "corrected")
    with in_process(load(tmp_path / "corrected"), Scripted()) as corrected:
        assert [routed(corrected, **body)["expert"] for body in BODIES[:2]] == ["qa", "code"]


def test_no_request_makes_the_log_unreadable(client, logged, monkeypatch):
    routed(client, messages=MATH)
    assert len(mediator_hf.score_routes(speaking.merged(), logged).rows) == 1
    routed(client, prompt='[{"role": "user", "content": "a"}, 7]')
    routed(client, prompt=" ")
    routed(client, messages=MATH[:1])
    routed(client, messages=[{"role": role, "content": "a"} for role in "xyz"])
    needs_variable = "{{ raise_exception('No mood') if not mood }}" + tiny.CHATML
    monkeypatch.setattr(client.app.version.preparer.tokenizer, "chat_template", needs_variable)
    routed(client, messages=MATH, chat_template_kwargs={"mood": "calm"})
    assert [row["prompt"] for row in rows(logged)[1:]] == [None] * 5
    assert len(mediator_hf.score_routes(speaking.merged(), logged).rows) == 1


def test_a_log_may_be_moved_away_and_a_failing_one_fails_no_request(client, logged):
    routed(client, messages=MATH)
    logged.rename(logged.with_name("earlier.jsonl"))
    routed(client, messages=MATH)
    assert len(rows(logged)) == 1
    logged.unlink(), logged.mkdir()
    assert routed(client, messages=MATH)["expert"] == "math"
    assert metric(client, "route_log_failures_total") == 1


def test_metrics_count_fallbacks_and_low_confidence_by_expert(client, model):
    texts = ["What is the weather like today?", *(tiny.prompts(n)[0] for n in speaking.SYSTEMS)]
    texts += ["12+3 (aei) ABC", "aei ABC", "[]{} 1+2"]
    route = model.route(**speaking.encoded(*texts))
    kinds = {
        "routed": [True] * len(texts),
        "fallbacks": [reason.fell_back for reason in route.reasons],
        "low_confidence": [confidence < 0.7 for confidence in route.confidences],
    }
    assert all(any(flags) and sum(flags) < len(texts) for flags in [*kinds.values()][1:])

    def counts():
        return {
            (k, e): metric(client, f"{k}_total", expert=e) for k in kinds for e in {*route.leaders}
        }

    before = counts()
    client.completions.create(model="merged", prompt=texts, n=2, max_tokens=1)
    client.completions.create(model="base", prompt=texts, max_tokens=1)
    for (kind, expert), count in counts().items():
        pairs = zip(route.leaders, kinds[kind], strict=True)
        assert count - before[kind, expert] == sum(flag for lead, flag in pairs if lead == expert)
