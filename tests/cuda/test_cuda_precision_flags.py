"""Global flags that select a kernel must have the forward's values in replay, and the user's afterwards."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from cuda_comparison import SCALE, WIDTH, assert_matches_plain, in_each_mode, make_batch, make_stack

from lowtide import _torch
from lowtide.trace.operator_info import get_operator_info

MATMUL = torch.backends.cuda.matmul
FLAGS = {
    "matmul_tf32": (MATMUL, "allow_tf32", True),
    "cudnn_tf32": (torch.backends.cudnn, "allow_tf32", False),
    "bf16_reduction": (MATMUL, "allow_bf16_reduced_precision_reduction", False),
    "fp16_accumulation": (MATMUL, "allow_fp16_accumulation", True),
    "matmul_precision": (MATMUL, "fp32_precision", "tf32"),
    "generic_precision": (torch.backends, "fp32_precision", "tf32"),
}


@contextlib.contextmanager
def set_flag(owner, name, value):
    if not hasattr(owner, name):
        pytest.skip(f"this version of torch has no {name}")
    previous = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, previous)


@pytest.fixture(autouse=True)
def restore_flags():
    flags = _torch.get_kernel_flags()
    yield
    _torch.switch_kernel_flags(_torch.get_kernel_flags(), flags)


@pytest.mark.parametrize("flag", FLAGS)
def test_switching_flags_sets_and_restores_each(flag):
    owner, name, value = FLAGS[flag]
    with set_flag(owner, name, value):
        inside = _torch.get_kernel_flags()
    outside, previous = _torch.get_kernel_flags(), getattr(owner, name)
    _torch.switch_kernel_flags(outside, inside)
    assert (getattr(owner, name), _torch.get_kernel_flags()) == (value, inside)
    _torch.switch_kernel_flags(inside, outside)
    assert (getattr(owner, name), _torch.get_kernel_flags()) == (previous, outside)


@pytest.mark.parametrize("flag", sorted(FLAGS.keys() - {"cudnn_tf32"}))
def test_cuda_product_reads_the_flags_that_affect_it(flag):
    op_info, baseline = get_operator_info(torch.ops.aten.mm.default), _torch.get_kernel_flags()
    assert op_info.read_flags(baseline, on_cuda=True) is baseline
    with set_flag(*FLAGS[flag]):
        assert op_info.read_flags(baseline, on_cuda=True) == _torch.get_kernel_flags() != baseline


@in_each_mode
def test_legacy_tf32_flags_changed_in_the_forward(accelerator, mode):
    def multiply_without_tf32(x):
        with set_flag(MATMUL, "allow_tf32", False), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            return F.conv1d((x @ x[:WIDTH].T / 16).T[None], x[:WIDTH, :, None].detach() / 16)[0].T

    model, batch = make_stack(multiply_without_tf32, accelerator), make_batch(accelerator, 512 * SCALE, WIDTH)
    with set_flag(MATMUL, "allow_tf32", True):
        assert_matches_plain(model, batch, mode, repeatable=False)
        assert MATMUL.allow_tf32 and torch.backends.cudnn.allow_tf32


@in_each_mode
def test_fp16_accumulation_enabled_for_the_forward_only(accelerator, mode):
    dtype = torch.float16 if accelerator.type == "cuda" else torch.float32
    model, batch = make_stack(F.gelu, accelerator, dtype=dtype), make_batch(accelerator, 1024, WIDTH, dtype=dtype)
    assert_matches_plain(model, batch, mode, lambda: set_flag(*FLAGS["fp16_accumulation"]))
