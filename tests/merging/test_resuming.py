"""A merge that was stopped goes on from its last finished piece, and writes the same files."""

import errno
import json
import os
import shutil
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy
import pytest
import tiny
import torch
import yaml
from oracles import slow
from routers import beside_router

from mediator_hf import OutputError, merge
from mediator_hf.cli import main
from mediator_hf.devices import CPU
from mediator_hf.job.resume_cache import ResumeCache
from mediator_hf.merging import resuming
from mediator_hf.merging.input_checks import checked_metadata
from mediator_hf.options import load_options

# The self-check keeps no work, so it would only run again on every start.
pytestmark = pytest.mark.usefixtures("no_self_check")


@pytest.fixture(scope="module", autouse=True)
def as_in_a_subprocess(all_everyday_prompts):
    """A killed merge starts in a subprocess, and must end with the same report as the others."""
    with all_everyday_prompts():
        yield


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    pool = tiny.make_pool(tmp_path_factory.mktemp("pool"), names=("math", "code"), layers=2)
    prompts = {name: texts[:8] for name, texts in pool.prompts.items()}
    options = {"centre": "base", "budget": beside_router(0.1, layers=2), "calibration_tokens": 64}
    return vars(pool) | options | {"prompts": prompts}


def files(folder):
    return {str(f.relative_to(folder)): f.read_bytes() for f in folder.rglob("*") if f.is_file()}


@pytest.fixture(scope="module")
def unbroken(inputs, tmp_path_factory):
    merge(**inputs, out=(out := tmp_path_factory.mktemp("unbroken") / "out"))
    return files(out)


class Recorder:
    """A recorder lists the finished pieces, and calls `stop` once after each one in `stops`."""

    def __init__(self, monkeypatch, stops=(), stop=None):
        self.names, self.stops, put = [], list(stops), ResumeCache.put

        def recorded(cache, name, *arguments):
            put(cache, name, *arguments)
            self.names.append(name)
            if self.stops and name == self.stops[0]:
                del self.stops[0]
                (stop or interrupt)()

        monkeypatch.setattr(ResumeCache, "put", recorded)


def interrupt(*_):
    raise KeyboardInterrupt


def stopped_at(piece, monkeypatch, **options):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        Recorder(patch, [piece])
        merge(**options)


def test_a_merge_stopped_at_every_stage_does_no_piece_twice(
    inputs, unbroken, tmp_path, monkeypatch, capsys
):
    stops = ["centre-00000", "fitted-router", "math.calibration", "code.3.priced-0", "math.trial"]
    stops += ["expert-00000", "math.fidelity", "weights"]
    recorder, out = Recorder(monkeypatch, stops), tmp_path / "out"
    for _ in stops:
        with pytest.raises(KeyboardInterrupt):
            merge(**inputs, out=out)
        assert not out.exists()
    merge(**inputs, out=out)
    assert capsys.readouterr().err.count("Resuming the merge") == len(stops)
    assert len(recorder.names) == len(set(recorder.names))
    assert files(out) == unbroken and [*tmp_path.iterdir()] == [out]


KILLED = """
import json, os, signal, sys
import mediator_hf

def kill(event, arguments):
    if event == sys.argv[2] and sys.argv[3] in str(arguments):
        os.kill(os.getpid(), signal.SIGKILL)

sys.addaudithook(kill)
mediator_hf.merge(**json.loads(sys.argv[1]))
"""


# In the middle of a calibration, and with the files half joined.
@pytest.mark.parametrize(
    "moment", [("os.rename", "code.9.sensitivity.piece"), ("os.remove", "new/expert-00000")]
)
@pytest.mark.slow
def test_a_killed_merge_resumes_in_another_process(inputs, unbroken, tmp_path, monkeypatch, moment):
    options = inputs | {"out": str(tmp_path / "out")}
    killed = subprocess.run([sys.executable, "-c", KILLED, json.dumps(options), *moment])
    assert killed.returncode == -signal.SIGKILL
    recorder = Recorder(monkeypatch)
    merge(**options)
    assert "math.calibration" not in recorder.names and "weights" in recorder.names
    assert files(tmp_path / "out") == unbroken and len([*tmp_path.iterdir()]) == 1


def test_sigterm_keeps_the_work_and_says_how_to_go_on(
    inputs, unbroken, tmp_path, monkeypatch, capsys
):
    (recipe := tmp_path / "recipe.yaml").write_text(yaml.safe_dump(inputs, sort_keys=False))
    command = ["merge", str(recipe), "--out", str(tmp_path / "out")]
    Recorder(monkeypatch, ["math.survey"], lambda: signal.raise_signal(signal.SIGTERM))
    assert main(command) == 143
    *_, first, second = capsys.readouterr().err.splitlines()
    assert first == "mediator: terminated" and second.endswith("Run it again to resume.")
    assert main(command) == 0
    assert "Resuming" in capsys.readouterr().err and files(tmp_path / "out") == unbroken


def test_what_a_power_cut_spoiled_is_done_again(inputs, unbroken, tmp_path, monkeypatch):
    stopped_at("math.trial", monkeypatch, **inputs, out=tmp_path / "out")
    [piece] = tmp_path.glob("*/scratch/code.3.sensitivity.piece")
    data, written = piece.read_bytes(), piece.stat()
    piece.write_bytes(data[:200] + bytes(300) + data[500:])
    os.utime(piece, ns=(written.st_atime_ns, written.st_mtime_ns))
    next(tmp_path.glob("*/new/centre-*")).write_bytes(b"")
    recorder = Recorder(monkeypatch)
    merge(**inputs, out=tmp_path / "out")
    assert {"centre-00000", "code.calibration"} <= set(recorder.names)
    assert "math.calibration" not in recorder.names and files(tmp_path / "out") == unbroken


@pytest.mark.parametrize("change", ["nothing", "option", "weights", "prompts", "owner"])
def test_changed_inputs_or_options_start_afresh(inputs, tmp_path, monkeypatch, capsys, change):
    copied = shutil.copytree(inputs["experts"]["math"], tmp_path / "math")
    (prompts := tmp_path / "math.txt").write_text("\n".join(tiny.prompts("math", 8)))
    options = inputs | {"experts": {"math": copied}, "prompts": {"math": prompts}}
    options["out"] = tmp_path / "merges" / "out"
    stopped_at("centre-00000", monkeypatch, **options)
    (copied / "merge.log").write_text("Only a log has changed.")
    options["experts"] = {"math": f"{tmp_path}/./math/"}
    if change == "option":
        options["seed"] = 1
    elif change == "weights":
        shutil.copyfile(
            f"{inputs['experts']['code']}/model.safetensors", copied / "model.safetensors"
        )
    elif change == "prompts":
        prompts.write_text("\n".join(tiny.prompts("math", 8, seed=1)))
    elif change == "owner":
        monkeypatch.setattr(os, "getuid", lambda real=os.getuid: real() + 1)
    recorder = Recorder(monkeypatch, ["fitted-router"])
    with pytest.raises(KeyboardInterrupt):
        merge(**options)
    assert ("centre-00000" in recorder.names) == (change != "nothing")
    assert ("Starting afresh" in capsys.readouterr().err) == (change not in ("nothing", "owner"))
    assert len([*tmp_path.glob("merges/*")]) == (change != "owner")


@pytest.mark.parametrize(("recipe", "piece"), [("ties", "part-00000"), slow("paper", "conflict-1")])
def test_other_recipes_resume_too(inputs, tmp_path, monkeypatch, recipe, piece):
    options = {"base": inputs["base"], "experts": inputs["experts"], "recipe": recipe}
    merge(**options, out=tmp_path / "unbroken")
    stopped_at(piece, monkeypatch, **options, out=tmp_path / "out")
    recorder = Recorder(monkeypatch)
    merge(**options, out=tmp_path / "out")
    assert piece not in recorder.names and files(tmp_path / "out") == files(tmp_path / "unbroken")


@pytest.mark.parametrize(
    ("fault", "raised", "is_kept"),
    [
        (KeyboardInterrupt(), KeyboardInterrupt, True),
        (RuntimeError("out of memory"), RuntimeError, True),
        (OSError(errno.ENOSPC, "full"), OutputError, True),
        (OutputError("it would fail again"), OutputError, False),
    ],
)
def test_a_fault_while_a_piece_is_written_keeps_the_work_if_it_may_pass(
    inputs, tmp_path, monkeypatch, fault, raised, is_kept
):
    def write_bytes(path, data, write=Path.write_bytes):
        if path.name.startswith("weights."):
            raise fault
        return write(path, data)

    monkeypatch.setattr(Path, "write_bytes", write_bytes)
    with pytest.raises(raised):
        merge(
            base=inputs["base"], experts=inputs["experts"], recipe="average", out=tmp_path / "out"
        )
    assert any(tmp_path.iterdir()) == any(tmp_path.glob("*/scratch/part-00000.piece")) == is_kept


def test_an_input_that_drops_out_for_a_while_costs_no_work(inputs, tmp_path, monkeypatch, capsys):
    copied, away = shutil.copytree(inputs["experts"]["math"], tmp_path / "math"), tmp_path / "away"
    command = ["merge", "--base", inputs["base"], "--expert", f"math={copied}", "--centre", "base"]
    command += ["--out", str(tmp_path / "out")]
    recorder = Recorder(monkeypatch, ["centre-00000"], lambda: copied.rename(away))
    assert main(command) == 1
    *_, error, note = capsys.readouterr().err.splitlines()
    assert "cannot read" in error and note.endswith("Run it again to resume.")
    away.rename(copied)
    assert main(command) == 0 and recorder.names.count("centre-00000") == 1


def test_a_merge_that_falls_back_to_the_cpu_keeps_its_key(inputs, monkeypatch):
    monkeypatch.setattr(resuming, "best_device", lambda: torch.device("cuda"))
    default, forced = (load_options(**inputs, device=name) for name in ("auto", "cpu"))
    key = partial(resuming.fingerprint, models=checked_metadata(default).files, examples={})
    on_gpu = key(default, device=torch.device("cuda"))
    assert key(default, device=CPU) == on_gpu != key(forced, device=CPU)


@pytest.mark.slow
def test_a_search_for_a_fidelity_keeps_each_trial(inputs, tmp_path, monkeypatch):
    options = inputs | {"budget": None, "fidelity": 90}
    merge(**options, out=tmp_path / "unbroken")
    stopped_at("math.trial-0", monkeypatch, **options, out=tmp_path / "out")
    recorder = Recorder(monkeypatch)
    merge(**options, out=tmp_path / "out")
    assert "math.trial-0" not in recorder.names and "code.trial-0" in recorder.names
    assert files(tmp_path / "out") == files(tmp_path / "unbroken")


def test_rows_may_hold_fields_that_are_not_json(inputs, tmp_path):
    rows = [{"prompt": text, "id": numpy.int64(1)} for text in tiny.prompts("math", 8)]
    experts = {"math": inputs["experts"]["math"]}
    merge(
        base=inputs["base"], experts=experts, prompts={"math": rows}, recipe="average", out=tmp_path
    )
    assert (tmp_path / "config.json").exists()
