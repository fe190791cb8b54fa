"""Compile the Triton kernels for a CUDA target, with no device: compile_kernels.py bfloat16 80 90

The arguments are those that a bank really launches with. It prints what each kernel needs.
"""

import itertools
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget

from mediator_hf.kernels import gpu
from mediator_hf.kernels.slot_routes import SlotRoutes
from mediator_hf.runtime.deltas import Delta


def launches(dtype):
    """Return the launches of a decoding step, of a long prompt and of an embedding."""
    bank, found = gpu.GpuBank([None] * 2, 256, 64, False, torch.device("cpu")), []
    bank.reserve(Delta.from_spec("int4:8:float32", torch.Size((64, 256))))
    routes = SlotRoutes(torch.zeros(1).long(), torch.zeros(1, 2).long(), torch.ones(1, 2))
    x, y = torch.ones(512, 256, dtype=dtype), torch.ones(512, 64, dtype=dtype)
    with patch.object(gpu, "launch", lambda name, grid, device, *rest: found.append((name, rest))):
        bank.add(y[:2], x[:2], routes, y[0], torch.ones(1, 64))
        bank.add(y, x, routes)
        bank.add_rows(x[:2], torch.zeros(2).long(), routes)
    return found


def compiled(name, arguments, capability):
    """Take a launch as far as the compiled kernel, with a driver that only names its target."""
    driver = SimpleNamespace(
        get_current_device=lambda: capability,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    triton.runtime.driver.set_active(driver)
    return getattr(gpu.triton_kernels(), name).warmup(*arguments, grid=(1,), num_warps=gpu.WARPS)


def main():
    dtype, capabilities = getattr(torch, sys.argv[1]), map(int, sys.argv[2:])
    for capability, (name, arguments) in itertools.product(capabilities, launches(dtype)):
        kernel = compiled(name, arguments, capability)
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            file.write(kernel.asm["cubin"])
            file.flush()
            command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
            usage = re.search(r"REG:\d+ STACK:\d+", subprocess.check_output(command, text=True))
        shared, tensor_cores = kernel.metadata.shared, "mma" in kernel.asm["ptx"]
        print(f"sm_{capability} {name}: {usage[0]} SHARED:{shared} MMA:{tensor_cores}", flush=True)


if __name__ == "__main__":
    main()
