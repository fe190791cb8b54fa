"""Installed outside the checkout, the package merges and generates."""

import os
import shutil
import subprocess
import sys

import pytest
import yaml
from oracles import slow
from paths import ROOT

USE = """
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


def wheel(folder):
    # From a copy, since a build leaves files in its source.
    hidden = shutil.ignore_patterns(".*", "build", "*.egg-info", "mediator-demo", "*.safetensors")
    source = shutil.copytree(ROOT, folder / "source", ignore=hidden)
    python("-m", "build", "--wheel", "--outdir", folder, source)
    return next(folder.glob("*.whl"))


def git_url(folder):
    if not (ROOT / ".git").exists():
        pytest.skip("not a git checkout")
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize("source", [wheel, slow(git_url)])
def test_an_installed_package_merges_and_generates(source, tiny_pool, tmp_path):
    site = tmp_path / "site"
    python("-m", "pip", "install", "--no-deps", "--target", site, source(tmp_path))
    assert list(site.glob("bin/mediator*"))
    recipe = vars(tiny_pool("llama")) | {"calibration_tokens": 64}
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    printed = python("-c", USE, site, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site)})
    assert "Recipe: auto" in printed
    assert (tmp_path / "merged" / "modeling_mediator.py").exists()
