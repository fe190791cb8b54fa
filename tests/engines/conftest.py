"""Runs under `make test-engines`, where vLLM and llama.cpp are installed."""

import importlib.metadata
import sys
from pathlib import Path

import pytest

sys.path.insert(0, str(Path(__file__).parents[2] / "benchmarks"))


@pytest.fixture(scope="session", autouse=True)
def small_cache():
    """Drop the variable that would outrank the flag for the size of each worker's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.delitem(importlib.import_module("serving").ENVIRONMENT, "VLLM_CPU_KVCACHE_SPACE")
        yield


@pytest.fixture(scope="session")
def official(tmp_path_factory):
    """An environment in which the CPU build has the name that the `vllm` command looks up."""
    record = tmp_path_factory.mktemp("path") / "vllm-0.dist-info"
    record.mkdir()
    version = importlib.metadata.version(importlib.metadata.packages_distributions()["vllm"][0])
    (record / "METADATA").write_text(f"Name: vllm\nVersion: {version.partition('+')[0]}+cpu\n")
    return {"PYTHONPATH": str(record.parent)}
