"""--overwrite replaces what mediator-hf wrote, and nothing else."""

import shutil

import published
import pytest
import tiny
from oracles import load, slow
from paths import FORMATS

from mediator_hf import OutputError, add, export, refit, remove
from mediator_hf import merge as merge_models
from mediator_hf.demo.tour import Demo, run_demo
from mediator_hf.repository.storage.staging import check_destination, staged

FORMAT_1 = FORMATS / "1"
PROMPTS = tiny.prompts("math", 8)


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def assert_refused(folder, name):
    for overwrite in (False, True):
        with pytest.raises(OutputError, match=name) as raised:
            check_destination(folder, [], overwrite)
        assert "--overwrite" not in str(raised.value)


VERBS = {
    "merge": lambda **output: merge_models(**published.options(), **output),
    "add": lambda **output: add(
        FORMAT_1.with_name("2") / "auto",
        expert="more",
        source=published.pool().base,
        prompts=PROMPTS,
        **output,
    ),
    "remove": lambda **output: remove(FORMAT_1 / "auto", expert="math", **output),
    "refit": lambda **output: refit(published.merged(), prompts={"math": PROMPTS}, **output),
    "export": lambda **output: export(FORMAT_1 / "auto", centre=True, **output),
    "demo": lambda **output: run_demo(Demo(*[published.pool().base] * 2), **output),
}


@pytest.mark.parametrize("verb", VERBS)
def test_no_verb_replaces_a_strangers_folder(verb, tmp_path):
    (tmp_path / "thesis.tex").write_text("precious")
    before = contents(tmp_path)
    with pytest.raises(OutputError, match=r"did not write \(thesis.tex\)"):
        VERBS[verb](out=tmp_path, overwrite=True)
    assert contents(tmp_path) == before


def test_a_folder_that_only_looks_like_ours_is_refused(tmp_path):
    folder = shutil.copytree(published.pool().base, tmp_path / "model")
    assert_refused(folder, "config.json")
    for name in ("report.json", "checksums.json"):
        (folder / name).write_text('{"recipe": "soup", "files": {}}')
    assert_refused(folder, "config.json")
    shutil.copytree(published.merged(), tmp_path / "parent" / "merged")
    assert_refused(tmp_path / "parent", "merged/")


OUTPUTS = {
    "merge": lambda out: shutil.copytree(published.merged(), out),
    "saved": lambda out: load(published.merged()).save_pretrained(out),
    "stock": lambda out: export(published.merged(), expert="math", out=out),
    "peft": lambda out: export(published.merged(), format="peft", rank=2, out=out),
    "vllm": lambda out: export(published.merged(), format="vllm", rank=2, out=out),
    "auto 1": lambda out: shutil.copytree(FORMAT_1 / "auto", out),
    "btx 1": lambda out: shutil.copytree(FORMAT_1 / "btx", out),
}
OWNERS_FILES = (
    "notes.txt",
    "LICENSE",
    "handler.py",
    ".git/HEAD",
    "adapters/own/adapter_config.json",
)


@pytest.mark.parametrize(
    "kind", [slow(kind) if kind in ("stock", "vllm") else kind for kind in OUTPUTS]
)
def test_an_output_is_replaced_unless_it_holds_something_else(kind, tmp_path):
    out = tmp_path / "out"
    OUTPUTS[kind](out)
    with (out / "README.md").open("a") as card:
        card.write("An edit.")
    (out / ".DS_Store").touch()
    # The second time round, it is as an earlier release left it.
    for _ in range(2):
        with pytest.raises(OutputError, match="pass --overwrite"):
            check_destination(out, [], overwrite=False)
        for name in OWNERS_FILES:
            (out / name).parent.mkdir(parents=True, exist_ok=True)
            (out / name).touch()
            assert_refused(out, name)
            (out / name).unlink()
            for parent in (out / name).parents:
                if not any(parent.iterdir()):
                    parent.rmdir()
        (out / "checksums.json").unlink(missing_ok=True)
    with staged(out, overwrite=True) as folder:
        (folder / "new").touch()
    assert sorted(path.name for path in out.iterdir()) == ["checksums.json", "new"]


def test_links_and_files_that_arrive_during_the_run_are_kept(tmp_path):
    out = shutil.copytree(published.merged(), tmp_path / "out")
    with pytest.raises(OutputError, match="late"), staged(out, overwrite=True):
        (out / "late").touch()
    (out / "late").rename(tmp_path / "card")
    (out / "README.md").unlink()
    (out / "README.md").symlink_to(tmp_path / "card")
    assert_refused(out, "README.md")


def test_an_export_that_was_trained_in_place_is_kept_but_a_damaged_merge_is_not(tmp_path):
    export(published.merged(), expert="math", out=tmp_path / "stock")
    tiny.base_model(seed=5).save_pretrained(tmp_path / "stock")
    assert_refused(tmp_path / "stock", r"\(model.safetensors\)")
    folder = shutil.copytree(published.merged(), tmp_path / "merged")
    first, second, *_ = folder.glob("*.safetensors")
    first.write_bytes(first.read_bytes()[:-9])
    second.write_bytes(b"")
    with pytest.raises(OutputError, match="pass --overwrite"):
        check_destination(folder, [], overwrite=False)


def test_saving_among_other_files_does_not_claim_them(tmp_path):
    (tmp_path / "optimizer.pt").touch()
    load(published.merged()).save_pretrained(tmp_path)
    assert_refused(tmp_path, r"\(optimizer.pt\)")
