"""The demo's data is sound, and its tour runs from training to scores on tiny models."""

import dataclasses
import shlex
import sqlite3
import subprocess
from pathlib import Path

import pytest
import tiny

from mediator_hf import MediatorForCausalLM
from mediator_hf.demo import chat, skills, tour
from mediator_hf.runtime.errors import OutputError


@pytest.mark.parametrize("skill", skills.SKILLS)
def test_no_test_prompt_is_trained_on(skill):
    train, test = skills.examples(skill, 400, 20)
    assert (len(train), len(test)) == (400, 20)
    assert not dict(train).keys() & dict(test).keys()
    assert not any(prompt.strip() in skills.DESCRIPTIONS[skill] for prompt, _ in test)
    assert (train, test) == skills.examples(skill, 400, 20)


def test_each_query_says_what_its_prompt_asks():
    for prompt, response in skills.examples("sql", 50, 0)[0]:
        _, column, _, table, _, key, sign, number = response.rstrip(";").split()
        wording = {">": "above", "<": "below", "=": "equal to"}[sign]
        assert sqlite3.complete_statement(response)
        assert all(part in prompt for part in (column, table, key, f"{wording} {number}"))


def test_chat_requests_are_distinct_and_varied():
    requests = chat.requests(100)
    assert len(set(requests)) == 100
    assert len({request.split()[0] for request in requests}) >= 12


def test_exact_match_reads_the_first_line_only():
    def generator(prompts, **settings):
        return [
            [{"generated_text": text}] for text in (" yes\nand more", "yes and more", "", "yes")
        ]

    assert tour.exact_match(generator, [("prompt", "yes")] * 4, tokens=8) == 0.5


@pytest.mark.usefixtures("no_self_check")
def test_the_whole_demo_on_tiny_models(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    pool = tiny.make_pool(tmp_path, names=("chat",))
    # Like the real base, this one then has no chat template.
    Path(pool.base, "chat_template.jinja").unlink()
    demo = tour.Demo(
        base=pool.base,
        instruct=pool.experts["chat"],
        steps=3,
        tokens_per_step=60,
        learning_rate=1e-2,
        test_examples=2,
        prompts_per_expert=20,
        calibration_tokens=64,
        answer_tokens=3,
    )
    exact_match = tour.exact_match

    def who_was_scored(generator, pairs, tokens):
        scored.append((Path(generator.model.name_or_path).name.partition("-")[0], pairs))
        return exact_match(generator, pairs, tokens)

    scored = []
    monkeypatch.setattr(tour, "exact_match", who_was_scored)
    scores = tour.run_demo(demo, tmp_path / "out")
    printed = capsys.readouterr().out
    assert list(scores) == ["base", "average", "Mediator", "expert"]
    assert all(list(row) == list(skills.SKILLS) for row in scores.values())
    tests = {name: skills.examples(name, demo.train_examples, 2)[1] for name in skills.SKILLS}
    shared = [(model, pairs) for model in ("base", "average", "out") for pairs in tests.values()]
    assert scored == [*shared, *tests.items()]

    *program, verb, folder = shlex.split(printed.splitlines()[-1])
    assert (verb, folder) == ("serve", str(tmp_path / "out"))
    assert "--port" in subprocess.check_output([*program, verb, "--help"], text=True)

    routes = [line.split()[1] for line in printed.splitlines() if line.startswith("route   ")]
    model = MediatorForCausalLM.from_pretrained(tmp_path / "out")
    for shown, pairs in zip(routes[:-1], tests.values(), strict=True):
        route = model.route(tiny.tokenizer().encode(pairs[0][0], return_tensors="pt"))
        assert shown == route.names[route.weights[0].argmax()]
    # A chat, as the playground sends it, reaches an expert in the form that it was trained on.
    prompt, tokenizer = tests["stock"][0][0], tiny.tokenizer()
    turns, read = [{"role": "user", "content": prompt.strip()}], []
    ids = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")
    model.get_input_embeddings().register_forward_pre_hook(lambda _, given: read.append(given[0]))
    model.generate(**ids, route="stock", max_new_tokens=1)
    assert tokenizer.decode(read[0][0]) == prompt

    with pytest.raises(OutputError, match="--overwrite"):
        tour.run_demo(demo, tmp_path / "out")

    cached, trained = sorted(tour.cache_folder().iterdir()), []
    monkeypatch.setattr(tour, "fine_tune", lambda *given, **settings: trained.append(settings))
    pairs, _ = skills.examples("sql", demo.train_examples, demo.test_examples)
    assert len(cached) == 3
    assert tour.trained_expert(demo, "sql", pairs) in cached
    assert not trained
    assert tour.trained_expert(dataclasses.replace(demo, steps=4), "sql", pairs) not in cached
    assert [settings["steps"] for settings in trained] == [4]
