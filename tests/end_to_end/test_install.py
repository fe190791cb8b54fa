"""Install the package outside the checkout, and merge and generate with it."""

import os
import shutil
import subprocess
import sys

import pytest
import yaml
from oracles import slow
from paths import ROOT

USE = """
import gc; gc.disable()  # This saves a second of the imports.
import sys, mediator_hf, transformers
from _mediator_launcher import main
assert mediator_hf.__file__.startswith(sys.argv[1]), mediator_hf.__file__
assert main(["merge", "recipe.yaml", "--out", "merged"]) == 0
generator = transformers.pipeline("text-generation", "merged")
assert generator("12 + 7", max_new_tokens=3)[0]["generated_text"].startswith("12 + 7")
"""


def python(*arguments, **options):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


def clone(folder):
    """Return pip's arguments for a copy of the checkout, as a build leaves files in its source."""
    hidden = shutil.ignore_patterns(".*", "build", "*.egg-info", "mediator-demo", "tests")
    # torch brings setuptools, and a build environment would take longer than the rest of the test.
    return ["--no-build-isolation", shutil.copytree(ROOT, folder / "source", ignore=hidden)]


def git_url(folder):
    if not (ROOT / ".git").exists():
        pytest.skip("not a git checkout")
    return [f"git+{ROOT.as_uri()}"]


def package_files(parent):
    files = (path for path in (parent / "mediator_hf").rglob("*") if path.is_file())
    return {path.relative_to(parent) for path in files if path.suffix != ".pyc"}


@pytest.mark.parametrize("source", [clone, slow(git_url)])
def test_an_installed_package_merges_and_generates(source, tiny_pool, tmp_path):
    site = tmp_path / "site"
    python("-m", "pip", "install", "--no-deps", "--no-compile", "--target", site, *source(tmp_path))
    assert list(site.glob("bin/mediator*"))
    if source is clone:
        # Templates, word lists and the kernel's C source are easily left out of a wheel.
        assert package_files(site) == package_files(ROOT)
    pool = tiny_pool("llama")
    recipe = {"base": pool.base, "experts": {"math": pool.experts["math"]}, "centre": "base"}
    recipe |= {"prompts": {"math": pool.prompts["math"]}, "calibration_tokens": 64}
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    printed = python("-c", USE, site, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site)})
    assert "Recipe: auto" in printed
    assert (tmp_path / "merged" / "modeling_mediator.py").exists()
