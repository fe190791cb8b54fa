"""Provide tiny merged models that every test shares, and take fixed costs out of other merges.

Copy a shared folder before changing it. Nothing heavy is imported at the top, because the process
that hands out the tests loads this file too, and the workers wait for it.
"""

import contextlib
import functools
import gc
import os
import sys
from unittest import mock

import pytest
import sharing

# Each has a step of ten seconds or more, which one worker must not be left to finish alone.
LONGEST = (
    "test_real_encoder.py",
    "test_guide.py",
    "test_distributed.py",
    "test_shipped_code.py",
    "test_install.py",
)


def pytest_configure(config):
    # Models are many small objects, which Python would search for cycles after every 700.
    gc.set_threshold(100_000)
    if sys.dont_write_bytecode:
        # Every subprocess would compile torch and transformers again, which takes longer than most
        # tests. A folder of its own keeps the bytecode away from the sources.
        default = str(config.rootpath / ".pytest_cache" / "bytecode")
        sys.pycache_prefix = os.environ.setdefault("PYTHONPYCACHEPREFIX", default)
        os.environ["PYTHONDONTWRITEBYTECODE"] = ""
        sys.dont_write_bytecode = False


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path.name not in LONGEST)


def pytest_collection_finish():
    # What has been imported stays alive, so searching it for garbage is wasted time.
    gc.freeze()


@pytest.fixture(scope="module", autouse=True)
def collect_garbage():
    """Free what the last file left, and spare later searches whatever outlived it."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def draw_picture():
    """Leave flushing, timing and drawing out of every test, and return what really draws."""
    from mediator_hf.repository.report import plots

    def write_placeholder(make_figure, report, path):
        # Like a picture, it changes with the figures.
        path.write_text(repr([report.layers, [expert.bytes for expert in report.experts]]))

    real = plots.draw_picture
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", lambda descriptor: None)
        patch.setattr("mediator_hf.job.work.PROBE_SECONDS", 0)
        patch.setattr(plots, "draw_picture", write_placeholder)
        yield real


@pytest.fixture
def real_pictures(draw_picture, monkeypatch):
    """Draw the card's pictures in this test, as a merge in a subprocess always does."""
    monkeypatch.setattr("mediator_hf.repository.report.plots.draw_picture", draw_picture)


@pytest.fixture(scope="session", autouse=True)
def all_everyday_prompts():
    """Try the default router on samples of prompts, and return a context that uses all.

    They are the everyday, wrapped and reworded ones, on which only the report depends. Build no
    folder in the context that another file shares.
    """
    from mediator_hf.routing import assessment, topic_fitting

    @contextlib.contextmanager
    def measuring(public_prompts, most_varied):
        with (
            mock.patch.object(assessment, "public_prompts", public_prompts),
            mock.patch.object(topic_fitting, "MOST_VARIED", most_varied),
        ):
            yield

    real = assessment.public_prompts, topic_fitting.MOST_VARIED
    fitting, held_out = assessment.public_prompts()
    with measuring(lambda: (fitting, held_out[::6]), 0):
        yield lambda: measuring(*real)


@pytest.fixture
def no_self_check(monkeypatch):
    """Skip the comparison of scores before and after a merge, in a test of something else."""
    monkeypatch.setattr("mediator_hf.merging.self_check.run_check", lambda *_: [])


@pytest.fixture(scope="session", autouse=True)
def shared_folder(tmp_path_factory):
    """shared_folder(key, build) is a folder that `build(folder)` makes once for all workers."""
    root = tmp_path_factory.getbasetemp()
    sharing.root = root.parent if "PYTEST_XDIST_WORKER" in os.environ else root
    return sharing.shared_folder


@pytest.fixture(scope="session")
def tiny_pool(tmp_path_factory):
    """tiny_pool(family, layers) is a base with three fine-tunes."""
    import tiny

    @functools.cache
    def pool(family, layers=None):
        return tiny.make_pool(tmp_path_factory.mktemp(family), family, layers=layers)

    return pool


@pytest.fixture(scope="session")
def tiny_merge(tiny_pool, shared_folder):
    """tiny_merge(recipe, family, **options) is the folder of a merged model."""
    from oracles import QUICK
    from routers import beside_router

    from mediator_hf import merge

    def folder(recipe, family="llama", **options):
        options = QUICK | options
        if recipe == "auto":
            options.setdefault("budget", beside_router(0.1))
        if recipe == "paper":
            # Among three layers of equal noise the published rule may pick none.
            options.setdefault("routed_layers", (0, 2))

        def build(place):
            pool = tiny_pool(family)
            prompts = {
                name: [{"prompt": text, "response": text[:4]} for text in texts]
                for name, texts in pool.prompts.items()
            }
            inputs = {"base": pool.base, "experts": pool.experts, "prompts": prompts}
            merge(**inputs | options, recipe=recipe, out=place / "merged")

        return shared_folder((recipe, family, sorted(options.items())), build) / "merged"

    return folder


@pytest.fixture(scope="session")
def tiny_encoder(shared_folder):
    from routers import save_encoder

    # Tests search published files for this folder's name.
    name = "private-encoder"
    return str(shared_folder(name, lambda place: save_encoder(place / name)) / name)


@pytest.fixture(scope="session")
def with_encoder(tiny_merge, tiny_encoder):
    """An auto merge whose router reads with the tiny encoder."""
    from routers import beside_router

    return tiny_merge("auto", router=tiny_encoder, budget=beside_router(0.3))


@pytest.fixture(scope="session")
def lossless_model(tiny_merge):
    from oracles import load

    return load(tiny_merge("lossless"))


@pytest.fixture(scope="session")
def paper_model(tiny_merge):
    from oracles import load

    return load(tiny_merge("paper"))
