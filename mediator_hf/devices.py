"""Choose a device, and find out what it can do and how much memory it has free."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import torch
from torch import Tensor

from mediator_hf.runtime.errors import OptionError

BEST = "auto"
CPU = torch.device("cpu")
# A cache of weights may take this share of the free memory.
CACHE_SHARE = 0.5
# A model fits a GPU if it leaves a tenth of the free memory for its activations and KV cache.
MODEL_SHARE = 0.9
# Each new shape of a bfloat16 product is compiled first, which a smaller matrix never repays.
SMALLEST_IN_BFLOAT16 = 2**16


def best_device() -> torch.device:
    # torch 2.6 has no `check_available`.
    return (torch.accelerator.is_available() and torch.accelerator.current_accelerator()) or CPU


def usable_device(name: str) -> torch.device:
    """Return the device of this name, or raise an OptionError if it cannot hold a tensor."""
    name = str(best_device()) if name == BEST else name
    try:
        torch.zeros(1, device=name).item()
    except (AssertionError, ImportError, RuntimeError) as error:
        cause = str(error).splitlines()[0].split(". ")[0]
        raise OptionError(f"device: {name} cannot be used here ({cause})") from error
    return torch.device(name)


def free_memory(device: torch.device = CPU) -> int:
    """Return the bytes that this process could still allocate on the device."""
    if device.type == "cuda":
        unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + unused
    if device.type == "xpu":
        return torch.xpu.mem_get_info(device)[0]
    # Apple's GPUs share the host's memory.
    free: int = psutil.virtual_memory().available
    # psutil knows nothing of a container's limit.
    for file in ("memory.max", "memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            limit = int(Path("/sys/fs/cgroup", file).read_text())
            free = min(free, limit - psutil.Process().memory_info().rss)
    return free


def gpu_with_room(nbytes: float) -> str | None:
    """Return the name of the first CUDA device that a model of this size fits, if there is one."""
    gpus = (torch.device("cuda", number) for number in range(torch.cuda.device_count()))
    return next((str(gpu) for gpu in gpus if nbytes <= MODEL_SHARE * free_memory(gpu)), None)


def cache_bytes(device: torch.device) -> int:
    """Return the bytes that a cache of weights may take on the device."""
    return int(CACHE_SHARE * free_memory(device))


def _cpu_has(feature: str) -> bool:
    features: dict[str, object] = getattr(torch.cpu, "get_capabilities", dict)()
    return bool(features.get(feature))


def has_native_bfloat16(device: torch.device) -> bool:
    """Return whether the device multiplies bfloat16 itself. Otherwise float32 is far faster."""
    if device.type == "cpu":
        return _cpu_has("avx512_bf16") or _cpu_has("amx_bf16")
    return device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)


def quick_dtype(matrix: Tensor) -> torch.dtype:
    """Return the fastest dtype for products with this matrix that need only three digits."""
    quick = matrix.numel() >= SMALLEST_IN_BFLOAT16 and has_native_bfloat16(matrix.device)
    return torch.bfloat16 if quick else torch.float32


def for_linalg(matrix: Tensor) -> Tensor:
    """Return the matrix in float32, on a device that has all of torch.linalg, which mps lacks."""
    return matrix.float() if matrix.is_cuda else matrix.cpu().float()


@contextmanager
def _bfloat16_allowed() -> Iterator[None]:
    products = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    before, products.fp32_precision = products.fp32_precision, "bf16"
    try:
        yield
    finally:
        products.fp32_precision = before


@functools.cache
def _onednn_keeps_float32() -> bool:
    """Return whether oneDNN stays exact when it may round, as it does without a matrix unit."""
    values = torch.linspace(1, 2, 512 * 512).view(512, 512)
    with _bfloat16_allowed():
        return torch.equal(values @ torch.eye(512), values)


@contextmanager
def quick_float32() -> Iterator[None]:
    """Hand float32 products to oneDNN, which on AMD processors is twice as fast as MKL.

    torch does so only where rounding to bfloat16 is allowed, so a check makes sure of no rounding.
    """
    if _cpu_has("amx_bf16") or not (_cpu_has("avx512_bf16") and _onednn_keeps_float32()):
        yield
        return
    with _bfloat16_allowed():
        yield
