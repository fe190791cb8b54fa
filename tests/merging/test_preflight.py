"""The checks that every verb makes on its output and its input."""

import shutil

import pytest

from mediator_hf import CheckpointError, OutputError, RepositoryError
from mediator_hf.merging.preflight import Preflight
from mediator_hf.repository.reader import MergedRepository


@pytest.fixture
def folder(tiny_merge, tmp_path):
    return shutil.copytree(tiny_merge("lossless"), tmp_path / "merged")


def spoil(folder):
    shard = min(folder.glob("*.safetensors"))
    shard.write_bytes(shard.read_bytes()[:-4] + b"\x01\x02\x03\x04")


def test_the_input_is_never_the_output(folder):
    with pytest.raises(OutputError, match="contains the input"):
        Preflight(folder, overwrite=True, merged=MergedRepository(folder))


def test_an_output_that_does_not_fit_is_refused(tmp_path):
    with pytest.raises(OutputError, match="MB free"):
        Preflight(tmp_path / "out", overwrite=False).require_disk(10**18)


def test_a_damaged_input_is_refused_before_the_work(folder, tmp_path):
    spoil(folder)
    preflight = Preflight(tmp_path / "out", overwrite=False, merged=MergedRepository(folder))
    with pytest.raises(RepositoryError, match="is damaged"), preflight.writing():
        pytest.fail("the work began")
    assert [*tmp_path.iterdir()] == [folder]


def test_an_input_that_changes_during_the_work_leaves_no_output(folder, tmp_path):
    preflight = Preflight(tmp_path / "out", overwrite=False, merged=MergedRepository(folder))
    with pytest.raises(CheckpointError, match="changed while it was in use"), preflight.writing():
        spoil(folder)
    assert [*tmp_path.iterdir()] == [folder]
