"""Run the Triton kernels on a GPU, or with TRITON_INTERPRET=1 in Triton's interpreter on a CPU."""

import functools
import os

import pytest
import torch

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
needs_triton = pytest.mark.skipif(
    not (INTERPRETED or torch.cuda.is_available()), reason="needs CUDA or TRITON_INTERPRET=1"
)


@functools.cache
def mend_interpreter():
    """Make the interpreter treat bfloat16 as a GPU does.

    It holds such numbers as integers, multiplies those as they are, and rounds towards zero.
    """
    import triton.language as tl
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    dot, cast = InterpreterBuilder.create_dot, InterpreterBuilder.cast_impl

    def cast_to_nearest(self, source, target):
        types = source.dtype.scalar, target.scalar
        if types == (tl.float32, tl.bfloat16):
            data = torch.tensor(source.data).bfloat16().view(torch.uint16)
        elif types == (tl.bfloat16, tl.float32):
            data = torch.tensor(source.data).view(torch.bfloat16).float()
        else:
            return cast(self, source, target)
        return TensorHandle(data.numpy(), target.scalar)

    def dot_of_numbers(self, left, right, *rest):
        return dot(self, *(self.cast_impl(each, tl.float32) for each in (left, right)), *rest)

    InterpreterBuilder.cast_impl, InterpreterBuilder.create_dot = cast_to_nearest, dot_of_numbers
