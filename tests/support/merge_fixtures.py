"""Share merges among the tests of how deltas are applied, which name this in pytest_plugins."""

import functools

import families
import pytest
import tiny
from oracles import load, stock_experts, with_random_deltas


@pytest.fixture(scope="session")
def packed(tiny_merge, tmp_path_factory):
    """packed(encoding, family) is a merge with random deltas, and the stock experts that it holds.

    Copy an expert before changing it.
    """

    @functools.cache
    def build(encoding, family):
        source, folder = tiny_merge("lossless", family), tmp_path_factory.mktemp(encoding)
        return with_random_deltas(source, folder / "merged", encoding, tiny.base_model(family))

    return lambda encoding="int4", family="llama": build(encoding, family)


@pytest.fixture(scope="session")
def family_pool(tmp_path_factory):
    """family_pool(model_type) is a tiny base of any family in transformers, and its experts."""

    def pool(name):
        return families.pool_of(families.tiny_model(name), tmp_path_factory.mktemp(name))

    return functools.cache(pool)


@pytest.fixture(scope="session")
def lossless_family(family_pool, tmp_path_factory):
    """lossless_family(model_type) is the loaded merge of that pool, and the pool's stock models."""

    def models(name):
        pool, folder = family_pool(name), tmp_path_factory.mktemp(name) / "merged"
        families.merge_lossless(pool, folder)
        return load(folder), stock_experts(pool)

    return functools.cache(models)


@pytest.fixture
def shipped_code_alone(monkeypatch):
    monkeypatch.setenv("MEDIATOR_KERNELS", "0")
