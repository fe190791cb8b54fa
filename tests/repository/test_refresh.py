"""refresh replaces the code, and migrates an earlier format, in a folder or on the Hub."""

import json
import shutil
from pathlib import Path

import hub_stand_in
import published
import pytest
import saved_models
import stored
from filelock import FileLock
from paths import FORMATS
from published import contents, outdated

import mediator_hf
from mediator_hf.cli import main
from mediator_hf.repository.publish.hub import push_folder

RELEASED_CODE = """
cached_route call_inputs config_checks configuration_mediator delta delta_factors delta_grid
delta_int4 delta_sparse delta_whole early_exit errors experts framing int4_kernel modeling_mediator
repository router router_gaussian router_mlp routes steered_modules steering stopping terms
"""


@pytest.fixture
def hub(tmp_path):
    with hub_stand_in.running(tmp_path / "home") as server:
        yield server


def first_release(folder, entry=b""):
    """A merge with the first release's file names, and an entry file that imports none of them."""
    shutil.copytree(
        published.merged(), folder, ignore=shutil.ignore_patterns("*.py", "checksums.json")
    )
    for name in RELEASED_CODE.split():
        (folder / f"{name}.py").write_bytes(entry if name == "modeling_mediator" else b"# old\n")
    (folder / "handler.py").write_text("# the owner's own\n")
    return folder


@pytest.mark.parametrize("entry", [b"", b"\xff", b"from .missing import name\n"])
def test_the_first_releases_code_is_removed(hub, tmp_path, entry):
    folder = first_release(tmp_path / "old", entry)
    for name in ("me/pushed", "me/refreshed"):
        hub.add(name, folder)
    push_folder(published.merged(), "me/pushed", private=False)
    mediator_hf.refresh("me/refreshed")
    mediator_hf.refresh(folder)
    expected = {*contents(published.merged()), "handler.py", "checksums.json"}
    for files in (
        contents(folder),
        *(repository.files for repository in hub.repositories.values()),
    ):
        assert {*files, "checksums.json"} == expected
    (folder / "router.py").write_text("# the owner's own\n")
    assert mediator_hf.refresh(folder) == []


def test_refresh_changes_only_the_shipped_code(tmp_path, capsys):
    folder = outdated(tmp_path / "old")
    assert main(["refresh", str(folder)]) == 0
    assert contents(folder) == contents(published.merged()) | {"handler.py": b"# the owner's own\n"}
    (folder / "routes.py").unlink()
    assert main(["refresh", str(folder)]) == main(["refresh", str(folder)]) == 0
    assert capsys.readouterr().out.splitlines()[-3:] == [
        "Updated retired.py, routes.py.",
        "Updated routes.py.",
        "The code is already current.",
    ]


def test_refresh_commits_to_the_named_branch(hub, tmp_path):
    old = outdated(tmp_path / "old")
    main_commit, _ = hub.add("me/merged", old), hub.add("me/merged", old, "next")
    mediator_hf.refresh("me/merged@next")
    repository = hub.repositories["me/merged"]
    assert repository.branches["main"] == main_commit
    assert "retired.py" not in repository.commits[repository.branches["next"]]
    assert not any(request.endswith(".safetensors") for request in hub.requests)
    assert mediator_hf.refresh("me/merged@next") == []


def test_refresh_leaves_stock_models_and_newer_formats_alone(tmp_path):
    with pytest.raises(mediator_hf.RepositoryError, match="not a routed Mediator model"):
        mediator_hf.refresh(published.pool().base)
    folder = outdated(tmp_path / "new")
    config = json.loads((folder / "config.json").read_bytes())
    (folder / "config.json").write_text(json.dumps(config | {"format_version": 99}))
    with pytest.raises(mediator_hf.RepositoryError, match="Upgrade"):
        mediator_hf.refresh(folder)
    assert (folder / "retired.py").exists()


def test_refresh_does_not_take_a_name_that_the_owner_uses(tmp_path):
    folder = shutil.copytree(FORMATS / "2/auto", tmp_path / "old")
    (folder / "files.py").write_text("# the owner's file")
    before = contents(folder)
    with pytest.raises(mediator_hf.OutputError, match=r"files\.py that its code does not import"):
        mediator_hf.refresh(folder)
    assert contents(folder) == before


def test_a_tokenizers_code_is_not_ours_to_remove(tmp_path):
    folder = shutil.copytree(published.merged(), tmp_path / "merged")
    listing = json.loads((folder / "checksums.json").read_bytes())
    for name in ("tokenization_custom.py", "dispatch.py"):
        (folder / name).touch()
        listing["files"][name] = {"bytes": 0, "sha256": "0"}
    (folder / "checksums.json").write_text(json.dumps(listing))
    assert mediator_hf.refresh(folder) == ["dispatch.py"]


@pytest.mark.parametrize("saved", ["1/auto", "2/paper"])
def test_an_earlier_format_is_migrated_alike_in_a_folder_and_on_the_hub(hub, tmp_path, saved):
    folder = shutil.copytree(FORMATS / saved, tmp_path / "old")
    (folder / "modeling_mediator.py").write_text("from .dispatch import anything\n")
    (folder / "dispatch.py").touch()
    if (path := folder / "checksums.json").exists():
        # The saved repositories come without their pictures.
        listing = json.loads(path.read_bytes())
        del listing["files"]["bytes.png"], listing["files"]["conflict.png"]
        path.write_text(json.dumps(listing))
    hub.add("me/old", folder)
    changed = mediator_hf.refresh(folder)
    assert {"config.json", "dispatch.py", "router.safetensors"} <= set(changed)
    assert mediator_hf.refresh("me/old") == changed
    assert hub.repositories["me/old"].files == contents(folder)
    assert stored.read_config(folder)["format_version"] == 3
    assert not list(folder.glob("model-*")) and not (folder / "dispatch.py").exists()
    assert mediator_hf.inspect(folder, verify=True).verified_files == len(contents(folder)) - 1
    saved_models.assert_same_outputs(folder, FORMATS / f"{saved}.outputs.safetensors")
    assert mediator_hf.refresh(folder) == []


def test_a_damaged_earlier_format_is_not_migrated(tmp_path):
    folder = shutil.copytree(FORMATS / "2/auto", tmp_path / "old")
    shard = folder / "model-00002-of-00005.safetensors"
    shard.write_bytes(shard.read_bytes()[:-4] + b"1234")
    before = contents(folder)
    with pytest.raises(mediator_hf.RepositoryError, match=shard.name):
        mediator_hf.refresh(folder)
    assert contents(folder) == before


@pytest.mark.parametrize("moves", [0, 12, -1])
def test_a_stopped_migration_is_finished_by_the_next_refresh(tmp_path, monkeypatch, moves):
    whole, stopped = (shutil.copytree(FORMATS / "1/paper", tmp_path / name) for name in "ab")
    changed = mediator_hf.refresh(whole)
    # All but the last, if it is negative.
    allowed = iter(range(moves % len([*{*changed} & {*contents(whole)}, "checksums.json"])))

    def replace(path, target):
        if next(allowed, None) is None:
            raise KeyboardInterrupt
        path.rename(target)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "replace", replace)
        mediator_hf.refresh(stopped)
    with pytest.raises(mediator_hf.RepositoryError, match=r"run `mediator refresh` on it again"):
        mediator_hf.inspect(stopped)
    assert mediator_hf.refresh(stopped)
    assert contents(stopped) == contents(whole)


def test_a_refresh_respects_another_and_follows_no_link(tmp_path):
    work = outdated(tmp_path / "old") / ".mediator-refresh"
    (work / "plan").mkdir(parents=True)
    with FileLock(work / "lock"), pytest.raises(mediator_hf.OutputError, match="another process"):
        mediator_hf.refresh(work.parent)
    assert mediator_hf.refresh(work.parent) and not work.exists()
    (work / "ready").mkdir(parents=True)
    (work / "ready" / "new").symlink_to(other := outdated(tmp_path / "other"))
    with pytest.raises(mediator_hf.OutputError, match="holds a link"):
        mediator_hf.refresh(work.parent)
    assert (other / "handler.py").exists()
