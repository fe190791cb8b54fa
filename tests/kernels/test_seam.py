"""The shipped code finds the package's kernels, and runs alone if it cannot use them."""

import json
import shutil
import subprocess
import sys
from importlib.machinery import PathFinder
from unittest.mock import Mock

import pytest
import torch
from oracles import MIXED, assert_rows_match, batch, close, load

from mediator_hf import kernels
from mediator_hf.kernels import cpu
from mediator_hf.runtime import products

pytest_plugins = ["merge_fixtures"]
REMOTE_PROGRAM = """
import atexit, gc; gc.disable(); atexit.register(gc.freeze)  # This saves two seconds.
import json, sys, torch
from transformers import AutoModelForCausalLM

def load():
    return AutoModelForCausalLM.from_pretrained(sys.argv[1], trust_remote_code=True)

model, calls = load(), []
kernels = sys.modules[type(model).__module__.rpartition(".")[0] + ".products"].installed_kernels()
run = kernels.cpu.KernelLayer.run
kernels.cpu.KernelLayer.run = lambda *arguments: calls.append(1) or run(*arguments)
with torch.no_grad():
    logits = model(torch.arange(40, 45)[None], route="code").logits
found = {"logits": logits.tolist(), "calls": len(calls), "imported": "mediator_hf" in sys.modules}
print(json.dumps(found | {"module": type(load()).__module__}))
"""
needs_kernel = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")


@needs_kernel
def test_a_repositorys_code_uses_the_kernels_and_keeps_its_classes(packed):
    folder, experts = packed()
    command = [sys.executable, "-c", REMOTE_PROGRAM, folder]
    found = json.loads(subprocess.check_output(command).splitlines()[-1])
    assert found["calls"] > 0 and not found["imported"]
    assert found["module"].startswith("transformers_modules.")
    close(torch.tensor(found["logits"]), experts["code"](torch.arange(40, 45)[None]).logits)


@pytest.mark.parametrize(
    ("source", "warning"),
    [
        (None, None),
        ("SEAM_VERSION = -1", "different releases"),
        ("raise RuntimeError('half installed')", "half installed"),
        ("", "SEAM_VERSION"),
    ],
    ids=["absent", "another seam", "broken", "empty"],
)
def test_kernels_that_cannot_be_used_are_left_alone(source, warning, tmp_path, monkeypatch):
    if source is not None:
        (tmp_path / "mediator_hf" / "kernels").mkdir(parents=True)
        (tmp_path / "mediator_hf" / "__init__.py").write_text("raise SystemExit('imported')")
        (tmp_path / "mediator_hf" / "kernels" / "__init__.py").write_text(source)
    logger = Mock()
    with monkeypatch.context() as patch:
        patch.setattr(products.logging, "get_logger", lambda name: logger)
        patch.setattr(sys, "path", [str(tmp_path)])
        # An editable install adds a finder of its own.
        patch.setattr(sys, "meta_path", [PathFinder])
        patch.delitem(sys.modules, "mediator_hf")
        found = products.find_kernels.__wrapped__()
        sys.modules.pop("_mediator_hf_kernels", None)
    assert found is None
    messages = [call.args[0] for call in logger.warning.call_args_list]
    assert [warning in message for message in messages] == ([True] if warning else [])


def test_the_package_matches_its_shipped_code_unless_switched_off(monkeypatch):
    assert products.installed_kernels() is kernels
    monkeypatch.setenv("MEDIATOR_KERNELS", "0")
    assert products.installed_kernels() is None


@needs_kernel
@torch.no_grad()
def test_the_kernel_points_only_at_the_experts_of_the_route(packed, monkeypatch):
    model, layers = load(packed()[0]), Mock(wraps=cpu.KernelLayer)
    monkeypatch.setattr(cpu, "KernelLayer", layers)
    for route, experts in (("code", 1), ({"math": 1, "qa": 1}, 2)):
        layers.reset_mock()
        model(**batch(), route=route)
        assert {len(call.args[0]) for call in layers.call_args_list} == {experts}


@torch.no_grad()
def test_without_fast_kernels_nothing_is_compiled(packed, monkeypatch):
    monkeypatch.setattr(cpu, "kernel", Mock(side_effect=AssertionError))
    load(packed()[0], fast_kernels=False).generate(**batch(), route=MIXED, max_new_tokens=2)


@torch.no_grad()
def test_without_the_package_fold_cache_warns_and_changes_nothing(
    packed, monkeypatch, shipped_code_alone
):
    (folder, experts), logger = packed(), Mock()
    model = load(folder, fold_cache=1)
    monkeypatch.setattr(products.logging.get_logger("transformers"), "warning_once", logger)
    close(model(**batch(), route="code").logits, experts["code"](**batch()).logits)
    assert "fold_cache" in logger.call_args.args[0]


def test_joined_factors_stand_in_where_there_is_no_compiler(packed, monkeypatch):
    monkeypatch.setattr(cpu, "kernel", lambda: None)
    folder, experts = packed("factors", "gpt2")
    assert_rows_match(load(folder), experts)
