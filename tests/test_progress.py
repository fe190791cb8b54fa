"""The progress of a merge, in a log and on a terminal."""

import io
import re
import sys

import pytest
import tiny
from oracles import QUICK
from routers import beside_router

from mediator_hf import merge
from mediator_hf.progress import scale_stages, showing_progress, stage, track


def test_a_log_gets_a_few_lines_that_cover_the_whole_merge(tmp_path, capsys):
    pool = tiny.make_pool(tmp_path, names=("math",))
    capsys.readouterr()
    merge(**vars(pool), budget=beside_router(0.1), centre="base", **QUICK, out=tmp_path / "out")
    log = capsys.readouterr().err
    percents = [int(number) for number in re.findall(r"(?m)^ *(\d+)% after [\d:]+: \w", log)]
    assert "\r" not in log and len(log.splitlines()) <= 10 + len(pool.prompts)
    assert percents == sorted(set(percents)) and len(percents) >= 5 and percents[-1] == 100


def test_a_terminal_gets_one_bar_in_which_each_loop_has_its_stage_s_span(monkeypatch):
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr(sys, "stderr", terminal)
    seen = []
    with showing_progress({"first": 1, "second": 3}) as progress:
        with stage("first"):
            pass
        with stage("second"):
            for _ in track("ab", "Outer", costs=[1, 2]):
                seen += [progress.done / 0.99 for _ in track("cd")]
    assert seen == pytest.approx([0.25, 0.375, 0.5, 0.75])
    assert terminal.getvalue().count("\n") == 1 and "100%" in terminal.getvalue()


def test_a_stage_that_turns_out_cheaper_leaves_more_of_the_bar_to_the_rest():
    with showing_progress({"first": 9, "second": 3}, shown=False) as progress:
        scale_stages(["first", "absent"], 1 / 9)
        with stage("first"):
            pass
        assert progress.done / 0.99 == pytest.approx(0.25)
