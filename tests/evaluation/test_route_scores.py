"""`mediator route` explains one prompt, and scores a file of labelled ones."""

import json
import re
import subprocess
import sys
from collections import Counter

import pytest
import tiny
import torch
from oracles import PROMPTS, load
from paths import FORMATS

from mediator_hf import DataError, MediatorForCausalLM, score_routes
from mediator_hf.cli import main
from mediator_hf.evaluation import route_scores
from mediator_hf.repository.reader import MergedRepository
from mediator_hf.runtime.routes import Route

FORMAT_1 = FORMATS / "1"
MATH, CODE, _ = PROMPTS
OFF_TOPIC = "What should I cook for dinner tonight?"
CHAT = [
    {"role": "user", "content": MATH},
    {"role": "assistant", "content": "7"},
    {"role": "user", "content": CODE},
]
ROWS = [
    {"expert": "math", "kind": "plain", "prompt": MATH},
    {"expert": "Code", "kind": "plain", "prompt": CODE},
    {"expert": "code", "kind": "chat", "messages": CHAT},
    {"expert": "base", "kind": "off topic", "prompt": OFF_TOPIC},
    {"expert": "math", "kind": "off topic", "prompt": OFF_TOPIC + "\x1b[2J"},
    {"expert": "base", "prompt": MATH},
]


def written(path, rows):
    path.write_text("\n".join(row if isinstance(row, str) else json.dumps(row) for row in rows))
    return path


def routes(folder):
    """Return the rows' routes from the model itself, as a user would ask it."""
    model, tokenizer = load(folder), tiny.tokenizer()
    texts = [
        row.get("prompt")
        or tokenizer.apply_chat_template(
            row["messages"], add_generation_prompt=True, tokenize=False
        )
        for row in ROWS
    ]
    return [model.route(tokenizer.encode(text, return_tensors="pt")) for text in texts]


def leaders(folder):
    return [route.leaders[0] for route in routes(folder)]


@pytest.mark.parametrize("router", ["topic", "auto", "paper"])
def test_the_scores_are_those_of_the_models_own_routes(router, with_encoder, tmp_path):
    folder = with_encoder if router == "topic" else FORMAT_1 / router
    scores, chosen = score_routes(folder, written(tmp_path / "rows.jsonl", ROWS)), leaders(folder)
    right = [row["expert"].lower() == leader for row, leader in zip(ROWS, chosen, strict=True)]
    assert [row.reason.leader for row in scores.rows] == chosen
    assert [row.right for row in scores.rows] == right and len({*right}) == 2
    assert scores.rate() == (sum(right), 6)
    assert scores.rate("off topic") == scores.rate("Off Topic") == (sum(right[3:5]), 2)
    assert [row.reason.fell_back for row in scores.rows] == [name == "base" for name in chosen]
    assert scores.rows[0].reason.read == MATH
    for row, route in zip(scores.rows, routes(folder), strict=True):
        others = dict(zip(route.names, route.probabilities[0].tolist(), strict=True))
        confidence = others.pop(row.reason.leader)
        assert [row.confidence, *route.confidences] == pytest.approx([confidence] * 2, abs=1e-4)
        assert row.runner_up_probability == pytest.approx(max(others.values()), abs=1e-4)
        assert others.get(row.runner_up, 0) == max(others.values())


def test_the_confidence_is_the_leaders_and_a_forced_route_has_none():
    route = Route(["a", "b"], torch.eye(2), [0, 1], torch.tensor([[0.75, 0.25], [0.875, 0.125]]))
    assert route.confidences == [0.75, 0.125] and route.select([1]).confidences == [0.125]
    assert Route(["a", "b"], torch.eye(2), [0, 1]).confidences is None


def test_rows_are_routed_in_batches_and_with_their_messages(with_encoder, monkeypatch):
    batches, route_prompts = [], MediatorForCausalLM.route_prompts

    def watched(model, prompts):
        batches.append(prompts)
        return route_prompts(model, prompts)

    monkeypatch.setattr(MediatorForCausalLM, "route_prompts", watched)
    monkeypatch.setattr(route_scores, "BATCH_ROWS", 4)
    scores = score_routes(with_encoder, ROWS)
    assert [len(batch) for batch in batches] == [4, 2]
    assert [prompt.messages for prompt in batches[0]] == [None, None, tuple(CHAT), None]
    assert [row.reason.leader for row in scores.rows] == leaders(with_encoder)


def test_a_tools_result_leaves_the_route_with_the_expert_that_called_it(with_encoder):
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "add", "arguments": "{}"}}]}
    turns = [CHAT[0], call, {"role": "tool", "content": CODE}, CHAT[1]]
    rows = [
        {"expert": "math", "messages": turns[:end], "tools": [{"name": "add"}]} for end in (2, 3, 4)
    ]
    assert score_routes(with_encoder, rows).rate() == (3, 3)


def test_the_command_shows_kinds_confusions_and_reasons(with_encoder, tmp_path, capsys):
    folder = tmp_path / ("long" * 30)
    folder.mkdir()
    command = ["route", str(with_encoder), "--file", str(written(folder / "rows.jsonl", ROWS))]
    assert main(command) == 0
    kinds, calibration, confusion, bars, listing, right = capsys.readouterr().out.split("\n\n")
    assert sum(int(line.split()[3]) for line in calibration.splitlines()[2:]) == len(ROWS)
    assert "math -> base  ####" in bars and "went to math (confidence " in right
    shown = [line.split("  ")[0] for line in kinds.splitlines()[2:]]
    assert shown == ["all", "plain", "chat", "off topic"]
    header, _, *rows = (line.replace("to ", "").split() for line in confusion.splitlines())
    counts = Counter(
        {(r[0], to): int(n) for r in rows for to, n in zip(header[1:], r[1:], strict=True)}
    )
    labels = [row["expert"].lower() for row in ROWS]
    assert +counts == Counter(zip(labels, leaders(with_encoder), strict=True))
    assert re.search(rf"line 5 fell back to base, not math \(conf.*\n  read  {OFF_TOPIC}", listing)
    assert "why   no expert is close" in listing and "\x1b" not in listing

    assert main([*command, "--json", "--plot", str(tmp_path / "confused.png")]) == 0
    assert (tmp_path / "confused.png").read_bytes().startswith(b"\x89PNG")
    rows = json.loads(capsys.readouterr().out)
    confidences = [row["confidence"] for row in rows]
    assert confidences == sorted(confidences) and len(set(confidences)) > 1
    assert all(row["place"].endswith(f"line {row['index'] + 1}") for row in rows)
    rows.sort(key=lambda row: row["index"])
    assert [row["reason"]["leader"] for row in rows] == leaders(with_encoder)


def test_rows_without_labels_are_listed_and_not_scored(with_encoder, tmp_path):
    scores = score_routes(with_encoder, written(tmp_path / "rows.txt", [MATH, "", CODE]))
    assert scores.rate() == (0, 0)
    assert "\nline 1 " in str(scores) and "\nline 3 " in str(scores)


def test_missing_labels_are_reported_with_the_fields_that_are_read(with_encoder, tmp_path, capsys):
    rows = [{"intent": "math", "prompt": MATH}, {"intent": "code", "prompt": CODE}]
    command = ["route", str(with_encoder), "--file", str(written(tmp_path / "rows.jsonl", rows))]
    said = (
        "No row has a label, so nothing was scored. The right expert is read from a field or "
        "column named `expert` or `label`.\n"
    )
    assert main(command) == 0 and capsys.readouterr().out.endswith(said)
    assert main([*command, "--json"]) == 0
    shown = capsys.readouterr()
    assert len(json.loads(shown.out)) == 2 and shown.err.endswith(said)
    some = written(tmp_path / "some.jsonl", [*rows, {"label": "math", "prompt": MATH}])
    assert "no label were not scored: 2 of 3." in str(score_routes(with_encoder, some))


def test_a_router_that_never_falls_back_gets_no_credit_for_base(tiny_merge, tmp_path):
    rows = [{"expert": "base", "prompt": text} for text in PROMPTS]
    assert score_routes(tiny_merge("lora"), written(tmp_path / "rows.jsonl", rows)).rate() == (0, 3)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"expert": "maths", "prompt": "a"}, "line 2: the expert 'maths'.*Did you mean 'math'"),
        ({"expert": "math", "query": "a"}, "line 2: it needs `prompt` or `messages`"),
        ({"expert": "math", "prompt": " "}, "line 2: it has an expert, but no prompt"),
        ({"expert": "math", "messages": CHAT[1:2]}, "line 2: it has an expert, but no prompt"),
        ({"expert": "math", "messages": ["hello"]}, "line 2: each turn"),
        ("{", "line 2: not valid JSON"),
        ("3", "line 2: expected text"),
    ],
)
def test_a_bad_row_is_named_before_the_model_loads(row, cause, with_encoder, tmp_path, monkeypatch):
    monkeypatch.delattr(MergedRepository, "load")
    with pytest.raises(DataError, match=cause):
        score_routes(with_encoder, written(tmp_path / "rows.jsonl", [ROWS[0], row]))


def test_bad_files_and_flags_get_one_line(with_encoder, tmp_path, capsys):
    for flags, cause in (
        (["--file", written(tmp_path / "empty.jsonl", [])], "holds no prompts"),
        (["--file", tmp_path / "gone.jsonl"], "cannot read"),
        (["--file", written(tmp_path / "rows.doc", ROWS)], "must end in"),
        (["text", "--file", "rows.jsonl"], "either a prompt or --file"),
        ([], "either a prompt or --file"),
        (["text", "--json"], "--json needs --file"),
        (["text", "--plot", "a.png"], "--plot needs --file"),
        (["--file", "rows.jsonl", "--plot", "rows.jsonl"], "must end in .png"),
        (["--file", "rows.jsonl", "--plot", tmp_path / "gone/a.png"], "there is no folder"),
    ):
        assert main(["route", str(with_encoder), *map(str, flags)]) == 1
        [line] = capsys.readouterr().err.splitlines()
        assert cause in line


def test_the_command_prints_the_route_and_no_warning(with_encoder):
    script = "import sys; from _mediator_launcher import main; sys.exit(main())"
    command = [sys.executable, "-c", script, "route", with_encoder, "--chat", OFF_TOPIC]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert re.search(r"\nlead  base, with confidence [01]\.\d{3}\n", done.stdout)
    assert f"read  {OFF_TOPIC}\nwhy   " in done.stdout
    # transformers imports torchao wherever it is installed, and that prints its row complaints.
    others = ("Loading weights", "torchao", "register_constant")
    lines = filter(None, done.stderr.splitlines())
    assert not [line for line in lines if not any(text in line for text in others)]
