"""Apply a layer's packed deltas on a CPU, for any mix of routes, in one native call.

Small torch operations cost more to start than to run, which is why cpu.c exists. This module
describes deltas to it, and decides which products are left to torch. Those decisions depend only on
the processor and on sizes, never on timings, so that the same call always rounds in the same way.

A delta is recognised by its `encoding`, since trust_remote_code makes other copies of its class.
"""

import ctypes
import functools
import math
from collections.abc import Callable, Sequence
from ctypes import c_int64, c_void_p
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from . import native

OUT_OF_MEMORY = "The CPU kernel could not allocate its working memory."
# These are the dtypes that the kernel reads and writes.
BITS = {torch.float32: 32, torch.bfloat16: 16}
# A stored row must fill the widest vector.
SHORTEST_ROW = 16
# Up to here, reading the centre's weight takes longer than multiplying by it.
FEW_TOKENS = 16
# From here, it pays to unpack a large delta once, for torch to multiply by.
MANY_TOKENS = 128
# It pays sooner for a layer of the router's encoder, which is always in float32.
MANY_ENCODER_TOKENS = 64
# torch generates code for each new shape of product, so unpacked ranks are padded to few values.
RANK_STEP = 64


@functools.cache
def kernel() -> Any:
    """Return the native library, or None if it cannot be built here."""
    return native.load_library()


def kernel_takes(x: Tensor) -> bool:
    """Return whether `x` is plain numbers on a CPU, of which no gradient is wanted."""
    plain = type(x) is Tensor and x.is_cpu and x.dtype in BITS and not x.requires_grad
    # A tracer sees only torch's operations.
    watched = torch.jit.is_tracing() or is_in_torch_dispatch_mode()
    return plain and not (watched or torch.is_autocast_enabled("cpu")) and kernel() is not None


@functools.cache
def torch_has_fast_product(dtype: torch.dtype) -> bool:
    """Return whether torch multiplies many tokens faster than the kernel does, in this dtype.

    For float32 torch always has a tuned library. For bfloat16 it has one only on the processors
    that oneDNN supports, and elsewhere takes one dot product after another.
    """
    if dtype is torch.float32:
        return True
    if not torch.backends.mkldnn.is_available():
        return False
    return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())


@functools.cache
def is_tuned_here() -> bool:
    """Return whether the kernel has AVX2 or AVX-512, and all of torch's threads.

    Only those builds were timed against torch. The others take just the deltas, and leave even
    those to torch where it has many tokens and a fast product.
    """
    has_threads = native.openmp_of_torch() is not None
    return has_threads and native.instruction_set() in native.INSTRUCTION_FLAGS


@functools.cache
def most_tokens_for_centre(dtype: torch.dtype) -> float:
    """Return the number of tokens up to which the kernel multiplies by the centre as well."""
    if not is_tuned_here():
        return 0
    if not torch_has_fast_product(dtype):
        return math.inf
    # torch's libraries are Intel's. The kernel is known to beat them only on AMD's processors.
    return FEW_TOKENS if native.is_amd() else 0


class DeltaStruct(ctypes.Structure):
    """The `Delta` of cpu.c, whose pointers are named by `tensors`. It keeps those tensors alive."""

    _fields_ = (
        *((name, c_int64) for name in ("bits", "rank", "outliers")),
        *((name, c_void_p) for name in ("first", "second", "input_exponents", "input_steps")),
        *((name, c_void_p) for name in ("output_exponents", "output_steps", "strengths")),
        *((name, c_void_p) for name in ("corrections", "places")),
    )

    def __init__(self, bits: int, rank: int, outliers: int = 0, **tensors: Tensor) -> None:
        super().__init__(bits, rank, outliers)
        self.tensors = {name: tensor.contiguous() for name, tensor in tensors.items()}

    def read_addresses(self) -> None:
        """Point at where the tensors are now. They move when they are put in shared memory."""
        for name, tensor in self.tensors.items():
            setattr(self, name, tensor.data_ptr())


class LayerStruct(ctypes.Structure):
    """The `Layer` of cpu.c."""

    _fields_ = (
        *((name, c_int64) for name in ("inputs", "outputs", "transposed", "experts")),
        ("deltas", c_void_p),
    )


def described(delta: Any, transposed: bool) -> DeltaStruct | None:
    """Return the kernel's description of a delta, or None if the kernel cannot read it.

    A `transposed` layer, such as Conv1D, stores its weight as [inputs, outputs].
    """
    rows, columns = ("input", "output") if transposed else ("output", "input")
    left, right = ("first", "second") if transposed else ("second", "first")
    encoding = getattr(delta, "encoding", None)
    if encoding == "grid":
        bits, rank = delta.size, 0
        tensors = {
            "first": delta.codes,
            f"{rows}_steps": delta.steps.float(),
            f"{columns}_exponents": delta.exponents,
        }
    elif encoding == "int4" and delta.size:
        bits, rank = 4, delta.size
        tensors = {
            left: delta.left,
            right: delta.right,
            "strengths": delta.strengths.float(),
            f"{rows}_exponents": delta.exponents[: delta.height],
            f"{columns}_exponents": delta.exponents[delta.height :],
        }
    elif encoding == "factors" and delta.size and delta.dtype in BITS:
        bits, rank = BITS[delta.dtype], delta.size
        # This is the one matrix that is copied, since it is stored with one component a column.
        tensors = {left: delta.left.T, right: delta.right}
    else:
        return None
    matrices = [tensor for tensor in tensors.values() if tensor.ndim == 2]
    if not all(matrix.is_cpu and matrix.shape[1] >= SHORTEST_ROW for matrix in matrices):
        return None
    return DeltaStruct(bits, rank, **tensors)


def kept_bytes(delta: Any) -> int | None:
    """Return the most bytes that `described` copies from a delta, or None if it would refuse it."""
    if delta.encoding == "grid":
        rows, copied = [delta.codes.shape[1]], 4 * delta.height
    elif delta.encoding == "int4" and delta.size:
        rows, copied = [delta.left.shape[1], delta.right.shape[1]], 4 * delta.size
    elif delta.encoding == "factors" and delta.size and delta.dtype in BITS:
        rows, copied = [delta.height, delta.width], delta.left.nbytes
    else:
        return None
    return copied if min(rows) >= SHORTEST_ROW else None


def is_readable(tensor: Tensor, x: Tensor, shape: tuple[int, ...]) -> bool:
    """Return whether the kernel may read `tensor` through a pointer, as it reads `x`."""
    alike = tensor.dtype is x.dtype and tensor.is_cpu
    return alike and tensor.shape == shape and tensor.is_contiguous()


def without(coefficients: Tensor, index: int) -> Tensor:
    """Return a copy of `coefficients` [segments, deltas] in which one delta has only zeros."""
    remaining = coefficients.clone()
    remaining[:, index] = 0
    return remaining


class KernelLayer:
    """One linear layer's deltas for the experts of one call. Build it anew for each call.

    Its methods take `coefficients` in float32, shaped [segments, deltas], and cut the tokens of `x`
    [..., inputs] into that many equal segments.
    """

    def __init__(
        self, deltas: Sequence[DeltaStruct], inputs: int, outputs: int, transposed: bool
    ) -> None:
        self.deltas, self.inputs, self.outputs = deltas, inputs, outputs
        self.transposed = transposed
        for delta in deltas:
            delta.read_addresses()
        self.array = (DeltaStruct * len(deltas))(*deltas)
        sizes = inputs, outputs, transposed, len(deltas)
        self.struct = LayerStruct(*sizes, ctypes.addressof(self.array))
        self.address = ctypes.addressof(self.struct)

    def linear(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, coefficients: Tensor
    ) -> Tensor:
        """Return the layer's output, given the centre's `weight` [outputs, inputs] and `bias`."""
        if (
            0 < x.numel() <= most_tokens_for_centre(x.dtype) * self.inputs
            and self.inputs >= SHORTEST_ROW
            and is_readable(weight, x, (self.outputs, self.inputs))
            and (bias is None or is_readable(bias, x, (self.outputs,)))
        ):
            return self.run(x, weight, bias, None, coefficients)
        for index in self.worth_unpacking(x, coefficients) if len(coefficients) == 1 else ():
            if not self.deltas[index].rank:
                # A grid is as large as the weight, so with one route one product serves both.
                (grid,) = self.unpack(index, float(coefficients[0, index]), x.dtype)
                weight, coefficients = grid.T.add_(weight), without(coefficients, index)
        return self.add(torch.nn.functional.linear(x, weight, bias), x, coefficients)

    def add(self, y: Tensor, x: Tensor, coefficients: Tensor) -> Tensor:
        """Return `y` [..., outputs] plus the deltas' products. This may change `y` itself."""
        if not y.numel():
            return y
        if y.dtype not in BITS:
            return self.add(y.float(), x, coefficients).to(y.dtype)
        y = y.contiguous()
        if x.dtype is not y.dtype:
            x = x.to(y.dtype)
        if x.numel() >= MANY_TOKENS * self.inputs:
            for index in self.worth_unpacking(x, coefficients):
                self.add_unpacked(y, x, index, coefficients[:, index])
                coefficients = without(coefficients, index)
            if not coefficients.any():
                return y
        return self.run(x, None, None, y, coefficients)

    def adder(self, coefficients: Tensor, start: int) -> Callable[[Tensor, Tensor], None]:
        """Return what adds the products with `x` to the columns from `start` of a wider `y`.

        It takes `y` [tokens, columns] and `x` [tokens, inputs]. For a few tokens it starts no torch
        operation, since each would take about as long as a small delta's product.
        """
        coefficients, segments = coefficients.float().contiguous(), len(coefficients)
        apply_layer, stop = kernel().apply_layer, start + self.outputs

        def add(y: Tensor, x: Tensor) -> None:
            (tokens, columns), bits = y.shape, BITS.get(y.dtype)
            if not (
                bits
                and 0 < tokens < MANY_TOKENS
                and tokens % segments == 0
                and stop <= columns
                and y.is_contiguous()
                and is_readable(x, y, (tokens, self.inputs))
            ):
                self.add_in_place(y[:, start:stop], x, coefficients)
            elif apply_layer(
                self.address,
                x.data_ptr(),
                None,
                None,
                y.data_ptr() + start * bits // 8,
                columns,
                tokens,
                coefficients.data_ptr(),
                tokens // segments,
                bits,
                torch.get_num_threads(),
            ):
                raise MemoryError(OUT_OF_MEMORY)

        return add

    def add_rows(self, y: Tensor, ids: Tensor, coefficients: Tensor) -> None:
        """Add the deltas' rows `ids` [tokens] to an embedding's output `y` [tokens, inputs]."""
        ids, coefficients = ids.long().contiguous(), coefficients.float().contiguous()
        total = y.contiguous() if y.dtype in BITS else y.float().contiguous()
        tokens, (segments, experts) = len(ids), coefficients.shape
        if y.shape != (tokens, self.inputs) or tokens % segments or experts != len(self.deltas):
            raise ValueError(f"An embedding of {self.inputs} channels was given {list(y.shape)}.")
        if kernel().add_rows(
            self.address,
            ids.data_ptr(),
            total.data_ptr(),
            tokens,
            coefficients.data_ptr(),
            tokens // segments,
            BITS[total.dtype],
        ):
            raise MemoryError(OUT_OF_MEMORY)
        if total is not y:
            y.copy_(total)

    def add_in_place(self, y: Tensor, x: Tensor, coefficients: Tensor) -> None:
        """Add the deltas' products to `y`, whatever its strides and its dtype."""
        if (total := self.add(y, x, coefficients)) is not y:
            y.copy_(total)

    def worth_unpacking(self, x: Tensor, coefficients: Tensor) -> list[int]:
        """Return the deltas that are so large, and have so many tokens, that torch is faster."""
        if x.numel() < MANY_TOKENS * self.inputs or not torch_has_fast_product(x.dtype):
            return []
        segment_length = x.numel() // self.inputs // len(coefficients)
        segments = coefficients.count_nonzero(dim=0).tolist()
        largest_light_rank = RANK_STEP if is_tuned_here() else 0
        return [
            index
            for index, delta in enumerate(self.deltas)
            if segments[index] * segment_length >= MANY_TOKENS
            and not 0 < delta.rank <= largest_light_rank
        ]

    def add_unpacked(self, y: Tensor, x: Tensor, index: int, coefficients: Tensor) -> None:
        """Add one delta's product to `y` with torch, given its `coefficients` [segments]."""
        if len(coefficients) == 1:
            *down, up = self.unpack(index, float(coefficients), x.dtype)
            inner = functools.reduce(torch.mm, down, x.reshape(-1, self.inputs))
            y.view(-1, self.outputs).addmm_(inner, up)
            return
        used = coefficients.nonzero()[:, 0]
        inputs = x.reshape(len(coefficients), -1)[used].view(-1, self.inputs)
        change = functools.reduce(torch.mm, self.unpack(index, 1.0, x.dtype), inputs)
        change = change.view(len(used), -1).mul_(coefficients[used, None])
        y.view(len(coefficients), -1).index_add_(0, used, change)

    def unpack(self, index: int, coefficient: float, dtype: torch.dtype) -> list[Tensor]:
        """Return one matrix or two, whose product [inputs, outputs] is coefficient * delta."""
        delta = self.deltas[index]
        if not delta.rank:
            shape = (self.inputs, self.outputs) if self.transposed else (self.outputs, self.inputs)
            first = second = torch.empty(shape, dtype=dtype, device="cpu")
        else:
            rank = delta.rank + (-delta.rank % RANK_STEP if dtype is torch.bfloat16 else 0)
            first = torch.zeros(rank, self.inputs, dtype=dtype, device="cpu")
            second = torch.zeros(rank, self.outputs, dtype=dtype, device="cpu")
        if delta.bits in BITS.values():
            first[: delta.rank] = delta.tensors["first"] * coefficient
            second[: delta.rank] = delta.tensors["second"]
        elif kernel().unpack_delta(
            self.address, index, coefficient, BITS[dtype], first.data_ptr(), second.data_ptr()
        ):
            raise MemoryError(OUT_OF_MEMORY)
        if delta.rank:
            return [first.T, second]
        return [first if self.transposed else first.T]

    def run(
        self,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        y: Tensor | None,
        coefficients: Tensor,
    ) -> Tensor:
        """Call `apply_layer` of cpu.c, with a contiguous `y` or else a `weight` or a `bias`."""
        x, coefficients = x.contiguous(), coefficients.contiguous()
        if y is None:
            y = x.new_empty((*x.shape[:-1], self.outputs))
        tokens, (segments, experts) = y.numel() // self.outputs, coefficients.shape
        if x.numel() != tokens * self.inputs or tokens % segments:
            raise ValueError(f"A layer of {self.inputs} inputs was given {list(x.shape)}.")
        is_float32 = coefficients.dtype is torch.float32 and coefficients.is_cpu
        if experts != len(self.deltas) or not is_float32:
            raise ValueError(f"The kernel needs {len(self.deltas)} float32 coefficients a segment.")
        if kernel().apply_layer(
            self.address,
            x.data_ptr(),
            None if weight is None else weight.data_ptr(),
            None if bias is None else bias.data_ptr(),
            y.data_ptr(),
            self.outputs,
            tokens,
            coefficients.data_ptr(),
            tokens // segments,
            BITS[x.dtype],
            torch.get_num_threads(),
        ):
            raise MemoryError(OUT_OF_MEMORY)
        return y


def packed_linear(
    codes: Tensor,
    bits: int,
    width: int,
    steps: Tensor,
    places: Tensor,
    corrections: Tensor,
    bias: Tensor | None,
    may_unpack: bool = False,
) -> Callable[[Tensor], Tensor] | None:
    """Return a linear layer of the router's encoder that needs no unpacked weight, if there is one.

    The weight [rows, width] is the levels in `codes` times each row's step, plus `corrections` at
    the flat indices in `places`. The layer maps [..., width] to [..., rows] in float32. If it
    `may_unpack`, it unpacks the weight for each call with many tokens, and lets torch multiply.
    """
    rows, length = codes.shape
    if bits not in (1, 2, 4, 8) or length < SHORTEST_ROW or kernel() is None:
        return None
    if bias is None:
        bias = torch.zeros(rows, device="cpu")
    fits = length == -(-width * bits // 8) and steps.shape == bias.shape == (rows,)
    if not fits or places.shape != corrections.shape:
        raise ValueError("a packed matrix has parts of the wrong size")
    if ((places < 0) | (places >= rows * width)).any():
        raise IndexError("an outlier's place is outside its matrix")
    delta = DeltaStruct(
        bits,
        rank=0,
        outliers=len(places),
        first=codes.cpu(),
        output_steps=steps.to("cpu", torch.float32),
        places=places.to("cpu", torch.int32),
        corrections=corrections.to("cpu", torch.float32),
    )
    bias = bias.detach().to("cpu", torch.float32).contiguous()
    coefficients = torch.ones(1, 1, dtype=torch.float32, device="cpu")

    def apply(x: Tensor) -> Tensor:
        layer = KernelLayer([delta], width, rows, transposed=False)
        if not may_unpack or x.numel() < MANY_ENCODER_TOKENS * width:
            return layer.run(x.float(), None, bias, None, coefficients)
        weight = layer.unpack(0, 1.0, torch.float32)[0].T
        weight.view(-1).index_add_(0, delta.tensors["places"], delta.tensors["corrections"])
        return torch.nn.functional.linear(x.float(), weight, bias)

    return apply
