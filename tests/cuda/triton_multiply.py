"""An elementwise product as a Triton kernel."""

import triton
import triton.language as tl


@triton.jit
def multiply_kernel(left, right, output, count, BLOCK: tl.constexpr):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = index < count
    tl.store(output + index, tl.load(left + index, mask=mask) * tl.load(right + index, mask=mask), mask=mask)


def launch_multiply(left, right, output):
    multiply_kernel[(triton.cdiv(left.numel(), 1024),)](left, right, output, left.numel(), BLOCK=1024)
    return output
