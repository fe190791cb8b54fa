import contextlib
import multiprocessing
import os
import resource
import shutil
import signal
import sys
from pathlib import Path

import numpy
import published
import pytest
import tiny
import torch
from safetensors.numpy import save_file

import mediator_hf
from mediator_hf.cli import main
from mediator_hf.repository.storage import staging
from mediator_hf.repository.storage.staging import check_destination, check_free_disk, staged
from mediator_hf.runtime.errors import OutputError


def names(folder):
    return sorted(path.name for path in folder.iterdir() if path.name != "checksums.json")


@pytest.fixture
def out(tmp_path):
    """An output that holds an earlier result, alone in its parent folder."""
    folder = tmp_path / "results" / "out[1]"
    with staged(folder) as new:
        (new / "old").write_text("precious")
    return folder


def assert_untouched(out):
    assert names(out) == ["old"]
    assert (out / "old").read_text() == "precious"


def test_the_output_appears_only_at_the_end_with_ordinary_permissions(tmp_path):
    out = tmp_path / "new" / "out"
    with staged(out, overwrite=False) as folder:
        (folder / "weights").touch()
        assert not out.exists()
    assert (names(out.parent), names(out)) == (["out"], ["weights"])
    assert out.stat().st_mode == out.parent.stat().st_mode


def test_replacing_needs_overwrite(out):
    with pytest.raises(OutputError, match="--overwrite"):
        check_destination(out, [], overwrite=False)
    with staged(out, overwrite=True) as folder:
        (folder / "new").touch()
        assert_untouched(out)
    assert (names(out.parent), names(out)) == ([out.name], ["new"])


def test_an_input_is_never_replaced(out, tmp_path):
    (tmp_path / "link").symlink_to(out)
    (tmp_path / "snapshot").mkdir()
    (tmp_path / "snapshot" / "weights").symlink_to(out / "old")
    (out / "inner").symlink_to(tmp_path / "snapshot")
    for given in (out, out / "old", out / "inner", tmp_path / "link", tmp_path / "snapshot"):
        with pytest.raises(OutputError, match="contains the input"):
            check_destination(out, ["org/model", str(given)], overwrite=True)
    (out / "inner").unlink()
    check_destination(out, ["org/model", str(out.parent)], overwrite=True)


def test_impossible_destinations(out, monkeypatch):
    with pytest.raises(OutputError, match="is a file"):
        check_destination(out / "old", [], overwrite=True)
    with pytest.raises(OutputError, match="not a writable folder"):
        check_destination(out / "old" / "deeper", [], overwrite=True)
    monkeypatch.chdir(out)
    with pytest.raises(OutputError, match="current folder"):
        check_destination("..", [], overwrite=True)


def test_free_disk(tmp_path):
    check_free_disk(tmp_path / "not" / "yet", 1)
    with pytest.raises(OutputError, match="MB free"):
        check_free_disk(tmp_path / "not" / "yet", shutil.disk_usage(tmp_path).total + 1)


def test_an_interruption_leaves_the_old_output_and_nothing_else(out):
    with pytest.raises(KeyboardInterrupt), staged(out, overwrite=True) as folder:
        (folder / "half").touch()
        raise KeyboardInterrupt
    assert_untouched(out)
    assert names(out.parent) == [out.name]


@contextlib.contextmanager
def small_disk():
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize(
    "write",
    [
        lambda path: path.write_bytes(bytes(9999)),
        lambda path: tiny.tokenizer().backend_tokenizer.save(str(path)),
        lambda path: save_file({"w": numpy.ones(999)}, path),
    ],
)
def test_running_out_of_space(out, write):
    with pytest.raises(OutputError, match="disk space"), staged(out, True) as folder, small_disk():
        write(folder / "weights")
    assert_untouched(out)
    assert names(out.parent) == [out.name]


def test_a_failed_swap_puts_the_old_output_back(out, monkeypatch):
    rename = Path.rename

    def refuse_the_new(path, target):
        if path.name == "new":
            raise PermissionError(13, "Permission denied")
        return rename(path, target)

    monkeypatch.setattr(Path, "rename", refuse_the_new)
    with pytest.raises(OutputError, match="Permission denied"), staged(out, overwrite=True):
        pass
    assert_untouched(out)


def test_a_live_run_is_not_cleaned_up_or_allowed_to_overwrite_another(tmp_path):
    out = tmp_path / "out"
    with pytest.raises(OutputError, match="already exists"), staged(out, False) as slow:
        with staged(out, False) as fast:
            (fast / "fast").touch()
        (slow / "slow").touch()
    assert (names(tmp_path), names(out)) == (["out"], ["fast"])


def test_a_failure_removes_the_parent_folders_that_it_made(tmp_path):
    with pytest.raises(KeyboardInterrupt), staged(tmp_path / "a" / "b" / "out"):
        raise KeyboardInterrupt
    assert names(tmp_path) == []


@pytest.mark.parametrize("verb", [["remove", "--expert=math"], ["export", "--centre"]])
def test_sigterm_gives_one_line_and_leaves_nothing(out, verb, monkeypatch, capsys):
    def terminating(work):
        def terminate(*arguments, **options):
            # The default action would end the test run.
            assert callable(signal.getsignal(signal.SIGTERM))
            signal.raise_signal(signal.SIGTERM)
            return work(*arguments, **options)

        return terminate

    source = published.merged()
    monkeypatch.setattr(staging, "flush", terminating(staging.flush))
    monkeypatch.setattr(staging, "_discard", terminating(staging._discard))
    capsys.readouterr()
    assert main([*verb, str(source), f"--out={out}", "--overwrite"]) == 143
    said = [line for line in capsys.readouterr().err.splitlines() if line and "%|" not in line]
    assert said == ["mediator: terminated"]
    assert_untouched(out)
    assert names(out.parent) == [out.name]
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL


def merge_until_killed(options):
    def kill_once_weights_are_written(event, arguments):
        if event == "open" and str(arguments[0]).endswith("recipe.yaml"):
            os.kill(os.getpid(), signal.SIGKILL)

    # The parent's threads are not in a forked process.
    torch.set_num_threads(1)
    sys.addaudithook(kill_once_weights_are_written)
    mediator_hf.merge(**options)


def test_a_killed_merge_leaves_the_old_output_and_the_next_one_tidies_up(out, no_self_check):
    options = published.options(prompts=None, out=out, overwrite=True)
    killed = multiprocessing.get_context("fork").Process(target=merge_until_killed, args=[options])
    killed.start()
    killed.join(120)
    killed.terminate()
    assert killed.exitcode == -signal.SIGKILL
    assert_untouched(out)
    assert list(out.parent.rglob("*.safetensors"))

    mediator_hf.merge(**options)
    assert names(out.parent) == [out.name]
    assert "config.json" in names(out)
    assert "old" not in names(out)


def test_weights_are_as_readable_as_any_other_file(tmp_path):
    with staged(tmp_path / "out") as folder:
        (folder / "config.json").write_text("{}")
        save_file({"a": numpy.zeros(1)}, folder / "model.safetensors")
    assert len({file.stat().st_mode for file in (tmp_path / "out").iterdir()}) == 1
