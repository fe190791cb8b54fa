import shutil
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def clean(tiny_pool):
    """Return a base and three fine-tunes with nothing wrong in them."""
    return tiny_pool("llama")


@pytest.fixture
def math(clean, tmp_path):
    """Return a copy of one fine-tune, for a test to change."""
    return Path(shutil.copytree(clean.experts["math"], tmp_path / "math"))
