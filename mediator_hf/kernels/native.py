"""Compile cpu.c once for this machine, as torch.compile would, and load it."""

import ctypes
import functools
import hashlib
import os
import platform
import shlex
import subprocess
import tempfile
from ctypes import c_float, c_int64, c_void_p
from pathlib import Path

import torch
from transformers.utils import HF_MODULES_CACHE, logging

SOURCE = Path(__file__).with_name("cpu.c")
FLAGS = ("-O2", "-ftree-vectorize", "-ffp-contract=off", "-shared", "-fPIC")
# The keys are torch's names for what it has found the processor to have.
INSTRUCTION_FLAGS = {
    "AVX512": ("-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mfma"),
    "AVX2": ("-mavx2", "-mfma"),
}
BFLOAT16_FLAG = "-mavx512bf16"
# GCC's runtime defines these, and those of LLVM and Intel have them too.
OPENMP_FUNCTIONS = ("GOMP_parallel", "GOMP_barrier", "omp_get_thread_num", "omp_get_num_threads")


@functools.cache
def instruction_set() -> str:
    return torch.backends.cpu.get_cpu_capability()


@functools.cache
def has_avx512_bfloat16() -> bool:
    supported = getattr(torch.cpu, "_is_avx512_bf16_supported", bool)
    return instruction_set() == "AVX512" and supported()


@functools.cache
def is_amd() -> bool:
    try:
        with Path("/proc/cpuinfo").open("rb") as processors:
            return b"AuthenticAMD" in processors.read(200)
    except OSError:
        return False


@functools.cache
def openmp_of_torch() -> list[c_void_p] | None:
    """Return the addresses of OPENMP_FUNCTIONS in the runtime that torch uses, if it has one.

    A symbol is looked up in a library and in all that the library links to, so this loads nothing.
    """
    try:
        extension = ctypes.CDLL(torch._C.__file__)
        return [ctypes.cast(getattr(extension, name), c_void_p) for name in OPENMP_FUNCTIONS]
    except (AttributeError, OSError):
        return None


def file_digest(path: Path) -> bytes:
    return hashlib.sha256(path.read_bytes()).hexdigest().encode()


def compile_library(folder: Path, instruction_flags: tuple[str, ...]) -> Path:
    """Return the path of the library in `folder`, and compile it unless it is there, undamaged."""
    flags = (*FLAGS, *instruction_flags)
    machine = platform.machine(), platform.system(), platform.libc_ver()
    identity = repr((file_digest(SOURCE), flags, machine))
    path = folder / f"kernel-{hashlib.sha256(identity.encode()).hexdigest()[:16]}.so"
    # Loading a library that was cut short kills the process, so each has its hash beside it.
    checksum = path.with_suffix(".sha256")
    if path.exists() and checksum.exists() and checksum.read_bytes() == file_digest(path):
        return path
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        built = Path(scratch, path.name)
        compiler = shlex.split(os.environ.get("CC") or "cc")
        command = [*compiler, *flags, str(SOURCE), "-o", str(built), "-lm"]
        subprocess.run(command, capture_output=True, check=True, text=True, errors="replace")
        checksum.write_bytes(file_digest(built))
        built.replace(path)
    return path


def compile_for_this_processor(folder: Path) -> Path:
    flags = INSTRUCTION_FLAGS.get(instruction_set(), ())
    if has_avx512_bfloat16():
        try:
            return compile_library(folder, (*flags, BFLOAT16_FLAG))
        except subprocess.CalledProcessError as error:
            # GCC has known the flag only since version 10.
            if BFLOAT16_FLAG not in error.stderr:
                raise
    return compile_library(folder, flags)


def open_library(path: Path) -> ctypes.CDLL:
    """Load a compiled cpu.c, and let it run on torch's threads."""
    library = ctypes.CDLL(str(path))
    library.apply_layer.argtypes = [*[c_void_p] * 5, *[c_int64] * 2, c_void_p, *[c_int64] * 3]
    library.add_rows.argtypes = [*[c_void_p] * 3, c_int64, c_void_p, c_int64, c_int64]
    library.unpack_delta.argtypes = [c_void_p, c_int64, c_float, c_int64, c_void_p, c_void_p]
    if (openmp := openmp_of_torch()) is not None:
        library.use_openmp(*openmp)
    return library


def load_library() -> ctypes.CDLL | None:
    """Return the kernel's library. If it cannot be built here, log why and return None."""
    try:
        return open_library(compile_for_this_processor(Path(HF_MODULES_CACHE, "mediator_kernels")))
    except subprocess.CalledProcessError as error:
        cause = error.stderr.strip()[:500] or str(error)
    except OSError as error:
        cause = str(error)
    logging.get_logger("transformers").warning(
        "Mediator will run more slowly on this CPU: its kernel needs GCC or Clang, and a writable "
        f"HF_MODULES_CACHE. {cause}"
    )
    return None
