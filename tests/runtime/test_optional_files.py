"""A repository gets the layer code that it needs and no more, and runs on that alone."""

import importlib
import shutil
import sys
from types import ModuleType

import families
import pytest

from mediator_hf import MediatorConfig
from mediator_hf.repository.code import save_config_and_code
from mediator_hf.repository.optional_code import optional_layer_files
from mediator_hf.runtime.files import ENTRY

pytest_plugins = ["merge_fixtures"]
OPTIONAL = {"lazy_weight", "route_passes", "sparse_delta"}


def assert_runs_on_its_files(source, experts, needed, tmp_path, monkeypatch):
    folder = shutil.copytree(source, tmp_path / "copy", ignore=shutil.ignore_patterns("*.py"))
    config = MediatorConfig.from_pretrained(folder)
    assert optional_layer_files(config) == needed
    shipped = {name.removesuffix(".py") for name in save_config_and_code(config, folder)}
    assert shipped & OPTIONAL == needed
    package = ModuleType(tmp_path.name)
    package.__path__ = [str(folder)]
    monkeypatch.setitem(sys.modules, package.__name__, package)
    entry = importlib.import_module(f"{package.__name__}.{ENTRY.removesuffix('.py')}")
    model = entry.MediatorForCausalLM.from_pretrained(folder, fast_kernels=False)
    wanted = {name: families.logits_of(experts[name]) for name in ("math", "qa")}
    families.assert_equals_experts(model, wanted)


@pytest.mark.parametrize(
    ("encoding", "family", "needed"),
    [
        ("int4", "llama", set()),
        ("grid", "gpt2", set()),
        ("sparse", "qwen2", {"sparse_delta"}),
        ("factors", "mixtral", {"lazy_weight"}),
    ],
)
def test_each_encoding(packed, encoding, family, needed, tmp_path, monkeypatch, shipped_code_alone):
    assert_runs_on_its_files(*packed(encoding, family), needed, tmp_path, monkeypatch)


@pytest.mark.parametrize(
    ("model_type", "needed"),
    [("lfm2", {"route_passes"}), ("gpt_oss", {"route_passes", "lazy_weight"})],
)
def test_irregular_families(lossless_family, model_type, needed, tmp_path, monkeypatch):
    model, experts = lossless_family(model_type)
    assert_runs_on_its_files(model.config.name_or_path, experts, needed, tmp_path, monkeypatch)
