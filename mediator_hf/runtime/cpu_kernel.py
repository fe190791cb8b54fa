"""Applies packed deltas on a CPU, for any mix of routes, in one native call for each layer.

Small torch operations cost more to start than to run. The kernel is compiled once for a machine, as
torch.compile would do it. Where that fails, the callers use torch's operations.
"""

import ctypes
import functools
import hashlib
import os
import platform
import shlex
import subprocess
import tempfile
import threading
from collections.abc import Iterable, Sequence
from ctypes import c_float, c_int64, c_void_p
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import is_in_torch_dispatch_mode
from transformers.utils import HF_MODULES_CACHE, logging

from .cpu_kernel_source import SOURCE
from .deltas import Delta, Factors, Grid, Int4Factors

FLAGS = ("-O2", "-ftree-vectorize", "-fopenmp", "-ffp-contract=off", "-shared", "-fPIC")
# By what torch has found the processor to have.
INSTRUCTION_FLAGS = {
    "AVX512": ("-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mfma"),
    "AVX2": ("-mavx2", "-mfma"),
}
OUT_OF_MEMORY = "The CPU kernel could not allocate its working memory."
DTYPES = (torch.float32, torch.bfloat16)
# A row must fill one vector.
SHORTEST_ROW = 16
# Up to here, reading the centre's weight takes longer than multiplying by it, so the kernel does.
FEW_TOKENS = 16
# From here, it pays to unpack a delta for torch's bfloat16 products, where the processor has them.
MANY_TOKENS = 128
# torch generates code for each new shape of product, so unpacked ranks are padded to few values.
RANK_STEP = 64


@functools.cache
def has_bfloat16() -> bool:
    return getattr(torch.cpu, "_is_avx512_bf16_supported", bool)()


def file_digest(path: Path) -> bytes:
    return hashlib.sha256(path.read_bytes()).hexdigest().encode()


def compiled(folder: Path) -> Path:
    flags = [*FLAGS, *INSTRUCTION_FLAGS.get(torch.backends.cpu.get_cpu_capability(), ())]
    if "-mavx512f" in flags and has_bfloat16():
        flags.append("-DHAS_BFLOAT16")
    identity = repr((SOURCE, flags, platform.machine(), platform.system(), platform.libc_ver()))
    path = folder / f"kernel-{hashlib.sha256(identity.encode()).hexdigest()[:16]}.so"
    # Loading a library that was cut short kills the process, so each has its hash beside it.
    seal = path.with_suffix(".sha256")
    if not (path.exists() and seal.exists() and seal.read_bytes() == file_digest(path)):
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            built, compiler = Path(scratch, path.name), shlex.split(os.environ.get("CC", "cc"))
            command = [*compiler, *flags, "-x", "c", "-", "-o", str(built), "-lm"]
            subprocess.run(command, input=SOURCE.encode(), capture_output=True, check=True)
            seal.write_bytes(file_digest(built))
            built.replace(path)
    return path


@functools.cache
def kernel() -> Any:
    """The native library, or None."""
    try:
        library = ctypes.CDLL(str(compiled(Path(HF_MODULES_CACHE, "mediator_kernels"))))
    except (OSError, subprocess.CalledProcessError) as error:
        logging.get_logger("transformers").warning(
            "Mediator will run more slowly on this CPU: its kernel needs a C compiler with OpenMP "
            f"and a writable HF_MODULES_CACHE. {error}"
        )
        return None
    library.apply_layer.argtypes = [*[c_void_p] * 5, c_int64, c_void_p, *[c_int64] * 3]
    library.unpack_delta.argtypes = [c_void_p, c_int64, c_float, c_void_p, c_void_p]
    return library


def kernel_takes(x: Tensor) -> bool:
    """Whether these inputs are plain numbers on a CPU, of which no gradient is wanted."""
    plain = type(x) is Tensor and x.is_cpu and x.dtype in DTYPES and not x.requires_grad
    # A tracer sees only torch's operations.
    watched = torch.jit.is_tracing() or is_in_torch_dispatch_mode()
    return plain and not (watched or torch.is_autocast_enabled("cpu")) and kernel() is not None


class DeltaStruct(ctypes.Structure):
    """The source's `Delta`. It keeps its tensors alive."""

    _fields_ = (
        *((name, c_int64) for name in ("bits", "rank", "outliers")),
        *((name, c_void_p) for name in ("first", "second", "input_exponents", "input_steps")),
        *((name, c_void_p) for name in ("output_exponents", "output_steps", "strengths")),
        *((name, c_void_p) for name in ("corrections", "places")),
    )

    def __init__(self, bits: int = 0, rank: int = 0, outliers: int = 0, **tensors: Tensor) -> None:
        self.tensors = {name: tensor.contiguous() for name, tensor in tensors.items()}
        super().__init__(bits, rank, outliers)
        self.addresses: list[int] = []
        self.follow()

    def follow(self) -> bool:
        """Point at the tensors, and say if they had moved, as they do into shared memory."""
        addresses = [tensor.data_ptr() for tensor in self.tensors.values()]
        if addresses == self.addresses:
            return False
        for name, address in zip(self.tensors, addresses, strict=True):
            setattr(self, name, address)
        self.addresses = addresses
        return True


class LayerStruct(ctypes.Structure):
    _fields_ = (
        *((name, c_int64) for name in ("inputs", "outputs", "transposed", "experts")),
        ("deltas", c_void_p),
    )


def described(delta: Delta | None, transposed: bool) -> DeltaStruct | None:
    """None if the kernel cannot read the delta."""
    rows, columns = ("input", "output") if transposed else ("output", "input")
    tensors: dict[str, Any]
    if isinstance(delta, Grid):
        bits, rank = delta.size, 0
        tensors = {"first": delta.codes, f"{rows}_steps": delta.steps.float()}
        tensors[f"{columns}_exponents"] = delta.exponents
    elif isinstance(delta, Int4Factors) and delta.size:
        bits, rank, sides = 4, delta.size, {rows: delta.left, columns: delta.right}
        tensors = {"first": sides["input"], "second": sides["output"]}
        tensors["strengths"] = delta.strengths.float()
        tensors[f"{rows}_exponents"] = delta.exponents[: delta.height]
        tensors[f"{columns}_exponents"] = delta.exponents[delta.height :]
    elif isinstance(delta, Factors) and delta.size and delta.dtype in DTYPES:
        # The one copy: the left factor is stored with one component a column.
        bits, rank, sides = 8 * delta.dtype.itemsize, delta.size, {rows: delta.left.T}
        sides[columns] = delta.right
        tensors = {"first": sides["input"], "second": sides["output"]}
    else:
        return None
    wide = all(own.shape[1] >= SHORTEST_ROW for own in tensors.values() if own.ndim == 2)
    return DeltaStruct(bits, rank, **tensors) if wide and tensors["first"].is_cpu else None


class KernelLayer:
    """One linear layer's deltas by expert, as pointers to their stored buffers. It has no route."""

    def __init__(
        self, deltas: Sequence[DeltaStruct | None], inputs: int, outputs: int, transposed: bool
    ) -> None:
        self.deltas, self.inputs, self.outputs = deltas, inputs, outputs
        self.transposed, self.lock = transposed, threading.Lock()
        self.experts = {expert for expert, delta in enumerate(deltas) if delta is not None}
        self.array = (DeltaStruct * len(deltas))(*(own or DeltaStruct() for own in deltas))
        sizes = inputs, outputs, transposed, len(deltas)
        self.struct = LayerStruct(*sizes, ctypes.addressof(self.array))
        self.address = ctypes.addressof(self.struct)

    def follow(self, experts: Iterable[int]) -> None:
        """Call this before each use of these experts."""
        with self.lock:
            for expert in experts:
                if (delta := self.deltas[expert]) is not None and delta.follow():
                    self.array[expert] = delta

    def linear(
        self, x: Tensor, weight: Tensor | None, bias: Tensor | None, gates: Tensor
    ) -> Tensor:
        """The product with `weight` [outputs, inputs] and with the deltas, plus `bias`."""
        y = x.new_empty((*x.shape[:-1], self.outputs))
        self._run(x, weight, bias, y, gates)
        return y

    def add(self, y: Tensor, x: Tensor, gates: Tensor) -> None:
        """Add the deltas' products to a contiguous `y`."""
        self._run(x.to(y.dtype), None, None, y, gates)

    def is_light(self, expert: int) -> bool:
        """Whether the delta's rank is so low that unpacking it would never pay."""
        delta = self.deltas[expert]
        return delta is None or 0 < delta.rank <= RANK_STEP

    def unpacked(self, expert: int, gate: float) -> list[Tensor]:
        """One or two bfloat16 matrices whose product is `gate` * delta, as [inputs, outputs]."""
        delta: Any = self.deltas[expert]
        sizes, rank = (self.inputs, self.outputs), delta.rank + -delta.rank % RANK_STEP
        shapes = [(rank, size) for size in sizes]
        shapes = shapes if rank else [sizes if self.transposed else sizes[::-1]]
        parts = [torch.zeros(own, dtype=torch.bfloat16, device="cpu") for own in shapes]
        first, last = parts[0], parts[-1]
        if delta.bits > 4:
            first[: delta.rank] = delta.tensors["first"] * gate
            last[: delta.rank] = delta.tensors["second"]
        elif kernel().unpack_delta(self.address, expert, gate, first.data_ptr(), last.data_ptr()):
            raise MemoryError(OUT_OF_MEMORY)
        return [first if self.transposed and not rank else first.T, *parts[1:]]

    def _run(self, x: Tensor, weight: Any, bias: Any, y: Tensor, gates: Tensor) -> None:
        x, tokens, units = x.contiguous(), y.numel() // self.outputs, gates.shape[0]
        if x.numel() != tokens * self.inputs or tokens % units:
            raise ValueError(f"A layer of {self.inputs} inputs was given {list(x.shape)}.")
        if kernel().apply_layer(
            self.address,
            x.data_ptr(),
            None if weight is None else weight.data_ptr(),
            None if bias is None else bias.data_ptr(),
            y.data_ptr(),
            tokens,
            gates.data_ptr(),
            tokens // units,
            x.dtype is torch.bfloat16,
            torch.get_num_threads(),
        ):
            raise MemoryError(OUT_OF_MEMORY)
