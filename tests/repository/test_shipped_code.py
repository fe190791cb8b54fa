"""The code in a repository is plain, holds one router, and runs without this package."""

import ast
import json
import re
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace

import hub_stand_in
import published
import pytest
import stored
from oracles import GREEDY, PROMPTS, load
from packaging.requirements import Requirement
from paths import FORMATS, SUPPORT
from safetensors.torch import load_file
from transformers import AutoTokenizer, dynamic_module_utils, pipeline

import mediator_hf
from mediator_hf.baselines import modeling_gated
from mediator_hf.repository.code import RUNTIME, shipped_code
from mediator_hf.repository.publish.hub import push_folder
from mediator_hf.repository.storage.staging import check_destination
from mediator_hf.runtime.configuration_mediator import OLDEST_TRANSFORMERS

LIBRARIES = {"torch", "transformers"}
# Those two require these.
LIBRARIES |= {"huggingface_hub", "jinja2", "packaging", "regex", "safetensors", "tokenizers"}
# These run other programs or native code, or open connections and pickles by hand.
FORBIDDEN = {"subprocess", "ctypes", "multiprocessing", "socket", "urllib", "pickle", "marshal"}
FORBIDDEN_CALLS = {"eval", "exec", "compile", "__import__"}
FORBIDDEN_TEXT = (
    r"os\.(system|popen|exec|spawn)|torch\.(compile\(|load\(|jit)|cpp_extension|#include"
)


def imported_modules(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield f".{node.module}" if node.level else node.module.partition(".")[0]


@pytest.mark.parametrize(
    ("saved", "kind"),
    [("2/encoder", "topic"), ("2/paper", "mlp"), ("1/auto", "gaussian"), ("2/auto", None)],
)
def test_a_repository_ships_what_it_imports_and_only_its_router(saved, kind):
    config = mediator_hf.MediatorConfig.from_pretrained(FORMATS / saved)
    if kind is None:
        config.router = None
    code = {name: text.decode() for name, text in shipped_code(config).items()}
    siblings = {f".{name.removesuffix('.py')}" for name in code}
    for name, text in code.items():
        relative = {module for module in imported_modules(ast.parse(text)) if module[0] == "."}
        assert relative <= siblings, name
    kinds = re.findall(r'(?m)^    kind = "(\w+)"', "".join(code.values()))
    assert kinds == ([kind] if kind else [])
    assert ("sentence_encoder.py" in code) == (kind == "topic")


def test_all_code_that_can_ship_is_plain():
    allowed = LIBRARIES | (sys.stdlib_module_names - FORBIDDEN)
    paths = sorted(RUNTIME.glob("*.py"))
    assert RUNTIME / "modeling_mediator.py" in paths
    for path in paths:
        tree = ast.parse(text := path.read_text(encoding="utf-8"))
        assert {module for module in imported_modules(tree) if module[0] != "."} <= allowed, path
        calls = (node.func for node in ast.walk(tree) if isinstance(node, ast.Call))
        assert not {getattr(call, "id", None) for call in calls} & FORBIDDEN_CALLS, path
        assert not re.search(FORBIDDEN_TEXT, text), path


def test_a_merge_holds_the_code_that_its_config_needs():
    files = published.contents(published.merged())
    code = {name: content for name, content in files.items() if name.endswith(".py")}
    assert code == shipped_code(mediator_hf.MediatorConfig.from_pretrained(published.merged()))


def modules_beyond(*roots):
    """Return the installed top-level modules that the distributions `roots` do not require."""

    def plain(name):
        return re.sub(r"[-_.]+", "-", name).lower()

    needed, waiting = set(), list(roots)
    while waiting:
        if (name := plain(waiting.pop())) not in needed:
            needed.add(name)
            requirements = map(Requirement, metadata.requires(name) or ())
            waiting += [
                r.name for r in requirements if not r.marker or r.marker.evaluate({"extra": ""})
            ]
    owners = metadata.packages_distributions()
    return [module for module in owners if not needed & set(map(plain, owners[module]))]


def damaged_copies(source, home):
    """Return copies of a merge by the text that their refusal must hold."""
    expert, other = (stored.expert_file(source, name).name for name in ("math", "code"))
    config = stored.read_config(source)

    def cut_index(folder):
        (folder / "model.safetensors").unlink()
        (folder / "model.safetensors.index.json").write_text("{")

    damage = {
        f"{expert} is missing": lambda folder: (folder / expert).unlink(),
        "router.safetensors is truncated": lambda folder: (
            folder / "router.safetensors"
        ).write_bytes(b"cut"),
        f"{expert} and config.json": lambda folder: shutil.copy(folder / other, folder / expert),
    }
    damage["index.json or a config"] = cut_index
    for version in (2, 4):
        text = json.dumps(config | {"format_version": version})
        damage[f"format version {version}"] = lambda folder, text=text: (
            folder / "config.json"
        ).write_text(text)
    folders = {}
    for number, (cause, apply) in enumerate(damage.items()):
        apply(folder := shutil.copytree(source, home / str(number) / "merged"))
        folders[cause] = folder
    return folders


@pytest.fixture(scope="module")
def stranger(tiny_merge, tmp_path_factory):
    """Run tests/support/stranger.py, and return its job, its results and the Hub that it used."""
    home, source = tmp_path_factory.mktemp("stranger"), published.merged()
    absent = modules_beyond("torch", "transformers")
    assert {"accelerate", "datasets", "peft"} <= set(absent)
    with hub_stand_in.running(home / "home") as hub:
        push_folder(source, "me/merged", private=False)
        hub.add("me/licensed", source, **published.EXTRAS)
        hub.add("me/pushed", FORMATS / "2/auto")
        centre = (tiny_merge("paper") / "model.safetensors").read_bytes()
        hub.add("me/mixed", source, **{"model.safetensors": centre})
        hub.add("me/refreshed", published.outdated(home / "old"))
        assert mediator_hf.refresh("me/refreshed") == ["retired.py", "routes.py"]
        three = shutil.copytree(tiny_merge("lossless"), home / "paged")
        stored.expert_file(three, "qa").unlink()
        hub.add("me/paged", three)
        hub.add("lab/input", home / "nothing")
        hub.repositories["lab/input"].private = True
        snippet = published.snippet(hub.repositories["me/merged"].files["README.md"].decode())
        job = {
            "absent": [*absent, "mediator_hf"],
            "prompts": PROMPTS,
            # These have different routers, and transformers names their code by the folder's name.
            "paper": tiny_merge("paper"),
            "changed": shutil.copytree(source, home / "changed" / "merged"),
            "saved": shutil.copytree(source, home / "saved"),
            "private": published.crediting(home / "private" / "merged", "base"),
            "snippets": [snippet.replace("merged", n) for n in ("merged", "pushed", "refreshed")],
            "damaged": damaged_copies(source, home) | {"model.safetensors and config": "me/mixed"},
            "continued": {},
            "room": 1.9 * stored.expert_file(three, "math").stat().st_size,
        }
        for saved in ("1/auto", "2/encoder"):
            mediator_hf.refresh(
                folder := shutil.copytree(FORMATS / saved, home / "formats" / saved)
            )
            written = load_file(FORMATS / f"{saved}.outputs.safetensors")["written"]
            job["continued"][saved] = folder, written[:, :-4].tolist()
        done = subprocess.run(
            [sys.executable, "-P", SUPPORT / "stranger.py"],
            input=json.dumps(job, default=str),
            env=hub.environment(home / "stranger") | {"HF_TOKEN": hub_stand_in.TOKEN},
            cwd=home,
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stderr[-3000:]
        names = ("me/merged", "me/pushed", "me/refreshed")
        verified = [mediator_hf.inspect(name, verify=True).verified_files for name in names]
    results = json.loads(done.stdout.splitlines()[-1])
    return SimpleNamespace(job=job, hub=hub, verified=verified, **results)


def test_a_stranger_gets_our_answers_before_and_after_saving(stranger):
    expected = pipeline("text-generation", str(stranger.job["paper"]))(PROMPTS, **GREEDY)
    assert stranger.answers == [expected, expected]


def test_a_stranger_loads_experts_from_the_hub_on_demand(stranger, tiny_pool):
    *answers, failure, drops = stranger.paged
    experts = (tiny_pool("llama").experts[name] for name in ("math", "code", "math"))
    assert answers == [pipeline("text-generation", path)(PROMPTS[0], **GREEDY) for path in experts]
    assert "'qa' cannot be loaded" in failure and drops == 2


def test_a_stranger_runs_whatever_was_pushed_or_refreshed(stranger):
    snippets, source = stranger.job["snippets"], published.merged()
    assert len(set(snippets)) == 3
    example = json.loads(re.search(r'"content": (".*")}', snippets[0])[1])
    inputs = AutoTokenizer.from_pretrained(source).apply_chat_template(
        [{"role": "user", "content": example}], add_generation_prompt=True, return_tensors="pt"
    )
    assert stranger.snippets == [load(source).generate(**inputs, max_new_tokens=32).tolist()] * 3


def test_a_strangers_push_is_whole_and_leaves_nothing_of_an_earlier_merge(stranger):
    local, repositories = published.contents(published.merged()), stranger.hub.repositories
    assert repositories["me/merged"].files.keys() == local.keys()
    pushed = repositories["me/pushed"].files
    assert pushed.keys() == (local | published.EXTRAS).keys() - {"checksums.json"}
    assert "## Experts" in pushed["README.md"].decode()
    assert stranger.verified == [len(local) - 1, 0, len(local) - 1]


def test_a_stranger_runs_an_earlier_format_once_it_is_refreshed(stranger):
    assert len(stranger.continued) == 2
    for saved, tokens in stranger.continued.items():
        assert tokens == load_file(FORMATS / f"{saved}.outputs.safetensors")["written"].tolist()


def test_a_stranger_is_told_which_file_is_at_fault(stranger):
    assert len(stranger.refusals) == 7
    for cause, refusal in stranger.refusals.items():
        assert cause in refusal


def test_a_stranger_does_not_publish_private_inputs(stranger):
    assert "(lab/input) is private" in stranger.private
    assert "me/public" not in stranger.hub.repositories


def test_a_strangers_changed_copy_has_no_stale_figures_or_checksums(stranger):
    folder = stranger.job["changed"]
    assert not (folder / "checksums.json").exists() and not list(folder.glob("*.png"))
    report = mediator_hf.inspect(folder, verify=True)
    assert report.find("changed_weights") and report.experts[0].fidelity is None


def test_a_strangers_save_leaves_nothing_of_an_earlier_merge(stranger):
    saved, source = (published.contents(stranger.job[name]) for name in ("saved", "paper"))
    assert saved.keys() == source.keys() - {"checksums.json"}


def test_a_strangers_copy_is_ours_to_replace_and_its_ids_show_damage(stranger, tmp_path):
    folder = shutil.copytree(stranger.job["saved"], tmp_path / "copy")
    check_destination(folder, [], overwrite=True)
    shard = stored.expert_file(folder, "code")
    shard.write_bytes(shard.read_bytes()[:-4] + b"1234")
    with pytest.raises(mediator_hf.RepositoryError, match=f"hash of {shard.name}"):
        mediator_hf.inspect(folder, verify=True)


def test_a_download_of_the_code_that_was_cut_off_is_finished(tmp_path, monkeypatch):
    monkeypatch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr(sys, "path", [*sys.path])
    entry = "auto_classes.py"
    with hub_stand_in.running(tmp_path / "home") as hub:
        hub.add("me/merged", published.merged())
        copied = (
            tmp_path / "modules" / dynamic_module_utils.get_cached_module_file("me/merged", entry)
        )
        whole = sorted(copied.parent.glob("[!_]*.py"))
        # Other files' imports are followed only when those are missing themselves.
        named = dynamic_module_utils.get_relative_imports(copied)
        assert {*named, copied.stem} == {path.stem for path in whole}
        for missing in whole[::3]:
            missing.unlink()
        dynamic_module_utils.get_cached_module_file("me/merged", entry)
    assert sorted(copied.parent.glob("[!_]*.py")) == whole


OLD_TRANSFORMERS = """
import importlib, sys, types
sys.modules["transformers"] = types.SimpleNamespace(__version__=sys.argv[1])
importlib.import_module("merged.auto_classes")
"""


def test_an_old_transformers_is_told_the_version_that_the_card_states(tmp_path):
    folder = shutil.copytree(published.merged(), tmp_path / "merged")
    command = [sys.executable, "-c", OLD_TRANSFORMERS, "5.2.0"]
    done = subprocess.run(command, cwd=folder.parent, capture_output=True, text=True)
    assert "needs transformers 5.17 or later, but 5.2.0" in done.stderr.splitlines()[-1]
    assert "`transformers` 5.17 or later" in published.read_card(folder)
    project = Path(mediator_hf.__file__).parents[1] / "pyproject.toml"
    assert f'"transformers>={OLDEST_TRANSFORMERS},' in project.read_text()
    assert modeling_gated.OLDEST_TRANSFORMERS == OLDEST_TRANSFORMERS
