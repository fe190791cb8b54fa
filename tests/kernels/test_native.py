"""The kernel's library is compiled once, is never loaded damaged, and may be missing."""

import ctypes
import shutil
from pathlib import Path

import pytest
import torch

from mediator_hf.kernels import cpu, native

needs_compiler = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")


@pytest.fixture
def source(tmp_path, monkeypatch):
    """Stand in for the real source, which takes seconds to compile."""
    path = tmp_path / "answer.c"
    path.write_text("int answer(void) { return 42; }")
    monkeypatch.setattr(native, "SOURCE", path)
    monkeypatch.setattr(native, "HF_MODULES_CACHE", tmp_path / "cache")
    return path


@pytest.mark.parametrize("compiler", ["false", "no-such-compiler"])
def test_without_a_compiler_there_is_no_kernel(compiler, source, monkeypatch):
    monkeypatch.setenv("CC", compiler)
    assert native.load_library() is None
    assert not [path for path in native.HF_MODULES_CACHE.rglob("*") if path.is_file()]


@needs_compiler
def test_the_warning_gives_the_compilers_complaint(source, monkeypatch):
    warnings = []
    monkeypatch.setattr(native.logging.get_logger("transformers"), "warning", warnings.append)
    source.write_text("#error something is amiss")
    assert native.load_library() is None
    assert ["something is amiss" in warning for warning in warnings] == [True]


@needs_compiler
def test_a_compiler_that_lacks_the_bfloat16_flag_does_without(source, tmp_path, monkeypatch):
    monkeypatch.setattr(native, "has_avx512_bfloat16", lambda: True)
    monkeypatch.setattr(native, "BFLOAT16_FLAG", "-mno-such-instructions")
    assert ctypes.CDLL(str(native.compile_for_this_processor(tmp_path))).answer() == 42


@needs_compiler
def test_a_damaged_kernel_is_rebuilt(source, tmp_path):
    path = native.compile_library(tmp_path, ())
    whole, built_at = path.read_bytes(), path.stat().st_mtime_ns
    assert native.compile_library(tmp_path, ()).stat().st_mtime_ns == built_at
    cut_short = whole[:999]
    for damaged, has_hash in ((cut_short, 1), (cut_short.ljust(len(whole), b"\0"), 1), (b"", 0)):
        path.write_bytes(damaged)
        if not has_hash:
            path.with_suffix(".sha256").unlink()
        assert native.compile_library(tmp_path, ()).read_bytes() == whole
    assert ctypes.CDLL(str(path)).answer() == 42


@needs_compiler
def test_the_kernel_runs_on_torchs_threads_and_links_to_no_openmp():
    assert (native.openmp_of_torch() is not None) == torch.backends.openmp.is_available()
    library = Path(cpu.kernel()._name).read_bytes()
    assert not any(runtime in library for runtime in (b"libgomp", b"libomp", b"libiomp"))
