"""A folder of fine-tunes, as trainers and people leave it, names a merge's experts."""

import os

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from mediator_hf import OptionError
from mediator_hf.options import MAX_EXPERTS, NAME, load_options
from mediator_hf.pool_folders import expert_name
from mediator_hf.recipe_file import MAX_BYTES

ADAPTER, MODEL = "adapter_config.json", "model.safetensors"


def folder_with(folder, *names, text=""):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text, encoding="utf-8")
    return folder


def relative(places, folder):
    return {name: os.path.relpath(getattr(at, "source", at), folder) for name, at in places.items()}


def with_native_separators(places):
    return {name: os.path.normpath(place) for name, place in places.items()}


def test_each_run_becomes_one_expert_and_the_rest_is_named(tmp_path):
    folder_with(
        tmp_path,
        *(f"task{number}/{ADAPTER}" for number in (10, 2)),
        f"task2/checkpoint-5/{ADAPTER}",
        *(f"stopped/checkpoint-{step}/{ADAPTER}" for step in (90, 100)),
        *(f"nested/{place}/{ADAPTER}" for place in ("checkpoint-900", "final")),
        f"stopped/tmp-checkpoint-110/{ADAPTER}",
        f"Café menu v1.2/{ADAPTER}",
        "whole/model-00001-of-00002.safetensors",
        f"base/{MODEL}",
        *(f"merged/{name}" for name in (MODEL, "report.json", "recipe.yaml")),
        *(f"{hidden}/{ADAPTER}" for hidden in (".ipynb_checkpoints", "__MACOSX/task2")),
        *("logs/events.txt", "lost+found/1", "old.zip", ".DS_Store"),
    )
    options = load_options(experts_from=tmp_path)
    assert list(relative(options.experts, tmp_path).items()) == [
        ("Cafe-menu-v1-2", "Café menu v1.2"),
        ("nested", os.path.join("nested", "final")),  # noqa: PTH118
        ("stopped", os.path.join("stopped", "checkpoint-100")),  # noqa: PTH118
        ("task2", "task2"),
        ("task10", "task10"),
        ("whole", "whole"),
    ]
    assert options.base == str(tmp_path / "base")
    said = "\n".join(options.notices)
    assert "Found 6 experts" in said and "Café menu v1.2 to Cafe-menu-v1-2" in said
    assert "checkpoint-100" in said and "logs, merged, old.zip" in said
    assert str(tmp_path) not in str(options.published({}))


def test_prompts_and_descriptions_are_found_and_given_ones_outrank_them(tmp_path):
    pool = folder_with(tmp_path / "pool", *(f"{name}/{ADAPTER}" for name in ("a", "b c", "d", "e")))
    folder_with(pool, "a/prompts.jsonl", "a/train.jsonl", "d/prompts.csv", "e/prompts.txt")
    folder_with(pool, "a/description.txt", text="\ufeffSums and\r\nproducts\r\n")
    folder_with(tmp_path / "data", "B C.jsonl.gz", "d.csv", "base.txt", "typo.csv", "notes.md")
    (tmp_path / "r.yaml").write_text("experts_from: pool\nprompts_from: data\nprompts: {e: e.txt}")
    options = load_options(tmp_path / "r.yaml")
    assert relative(options.prompts, tmp_path) == with_native_separators(
        {
            "a": "pool/a/prompts.jsonl",
            "b-c": "data/B C.jsonl.gz",
            "d": "data/d.csv",
            "e": "e.txt",
            "base": "data/base.txt",
        }
    )
    assert options.describe == {"a": "Sums and products"}
    assert options.notices[-1].endswith("no expert's name: typo.csv.")
    assert load_options(experts_from=pool, recipe="ties", prompts={"b-c": "b.txt"}).describe == {}


def test_a_given_expert_or_base_is_not_found_again(tmp_path):
    folder_with(
        tmp_path, f"数学/{ADAPTER}", f"run/a/{ADAPTER}", f"run/b/{ADAPTER}", f"llama/{MODEL}"
    )
    experts = {"math": str(tmp_path / "数学"), "best": str(tmp_path / "run" / "b")}
    options = load_options(experts_from=tmp_path, experts=experts, base=tmp_path / "llama")
    assert options.experts == experts


def test_an_expert_that_is_given_keeps_the_prompts_and_description_of_its_folder(tmp_path):
    models = ["run/checkpoint-1", "run/checkpoint-2", "数学", "old", "team/a", "team/b", "x/final"]
    pool = folder_with(tmp_path / "pool", *(f"{model}/{ADAPTER}" for model in models))
    folder_with(pool, *(f"{at}/prompts.txt" for at in ("run", "old", "team", "team/a", "x/final")))
    folder_with(pool, f"z/{ADAPTER}", "z/prompts.txt")
    folder_with(pool, "run/Description.TXT", text="Sums")
    experts = {"z": pool / models[0], "math": pool / "数学", "old": "org/new"}
    experts |= {name: pool / "team" / name for name in "ab"}
    data = folder_with(tmp_path / "data", "数学.csv")
    options = load_options(experts_from=pool, prompts_from=data, experts=experts)
    assert relative(options.prompts, pool) == with_native_separators(
        {
            "z": "run/prompts.txt",
            "math": "../data/数学.csv",
            "old": "old/prompts.txt",
            "a": "team/a/prompts.txt",
            "x": "x/final/prompts.txt",
        }
    )
    assert options.describe == {"z": "Sums"}


def test_a_hub_id_hides_no_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(folder_with(tmp_path, f"a/{ADAPTER}", f"b/{ADAPTER}") / "a")
    assert list(load_options(experts_from="..", base="org/base").experts) == ["a", "b"]


def test_an_expert_whose_folder_cannot_be_read_is_not_left_out(tmp_path):
    (folder_with(tmp_path, f"a/{ADAPTER}") / "b").symlink_to(tmp_path / "unmounted")
    with pytest.raises(OptionError, match=r"cannot read the folder .*b: No such file"):
        load_options(experts_from=tmp_path)


def test_the_recipe_that_the_largest_merge_writes_is_not_too_long_to_read():
    def recipe_bytes(count):
        names = [f"{number:x>64}" for number in range(count)]
        texts = {
            "prompts": dict.fromkeys(names, "p"),
            "describe": dict.fromkeys(names, "sum " * 100),
        }
        options = load_options(experts=dict.fromkeys(names, "folder"), **texts)
        return len(yaml.safe_dump(options.published({n: f"org/{n}@{'0' * 40}" for n in names})))

    assert MAX_EXPERTS * (recipe_bytes(2) - recipe_bytes(1)) + recipe_bytes(1) < MAX_BYTES


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ([], "is not a folder"),
        (["notes/todo.txt"], "no folder in .* holds a model"),
        ([ADAPTER], "holds one fine-tune"),
        ([f"checkpoint-1/{ADAPTER}", f"checkpoint-2/{ADAPTER}"], "holds one fine-tune"),
        ([f"team/a/{ADAPTER}", f"team/b/{ADAPTER}"], r"team holds several models \(a, b\)"),
        ([f"x/{run}/checkpoint-1/{ADAPTER}" for run in "ab"], "x holds several models"),
        ([f"a b/{ADAPTER}", f"A.b/{ADAPTER}"], "would both be called"),
        ([f"数学/{ADAPTER}"], "数学 has a name that no expert can take"),
        ([f"a/{ADAPTER}", "a/prompts.csv", "a/prompts.txt"], "could each be those of a"),
        ([f"a/{ADAPTER}", "a/description.txt"], r"describe\.a: it is empty"),
    ],
)
def test_a_folder_that_is_not_clear_is_refused_with_its_cause(tmp_path, files, cause):
    with pytest.raises(OptionError, match=cause):
        load_options(experts_from=folder_with(tmp_path / "pool", *files))


def test_a_folder_of_prompts_for_nobody_is_refused(tmp_path):
    with pytest.raises(OptionError, match=r"has an expert's name, such as a\.jsonl"):
        load_options(experts={"a": "org/a"}, prompts_from=folder_with(tmp_path, "b.jsonl"))


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.text(max_size=80))
def test_any_folders_name_becomes_a_valid_name_or_none(text):
    name = expert_name(text)
    assert not name or NAME.fullmatch(name)
    if NAME.fullmatch(text) and text[-1].isalnum():
        assert name == text
