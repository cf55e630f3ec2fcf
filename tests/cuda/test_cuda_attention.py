"""Fused attention kernels, whose secondary results hold padding and Philox state."""

import pytest
import torch.nn.functional as F
from cuda_comparison import HALF, assert_matches_plain, in_each_mode, make_batch, make_stack, requires_cuda
from torch.nn.attention import SDPBackend, sdpa_kernel


@requires_cuda
@in_each_mode
@pytest.mark.parametrize(
    ("backend", "length", "use_mask"),
    [("FLASH_ATTENTION", 125, False), ("EFFICIENT_ATTENTION", 125, True), ("CUDNN_ATTENTION", 128, False)],
)
def test_attention_with_dropout_is_replayed(accelerator, mode, backend, length, use_mask):
    """A length of 125 pads the log-sum-exp. Efficient attention returns its Philox seed on the CPU."""

    def compute_attention(x):
        heads = x.unflatten(-1, (4, 64)).transpose(1, 2)
        mask = x.detach()[:, None, None, :, 0].expand(-1, 4, length, -1).contiguous() if use_mask else None
        with sdpa_kernel(getattr(SDPBackend, backend)):
            output = F.scaled_dot_product_attention(heads, heads, heads, mask, dropout_p=0.1, is_causal=not use_mask)
        return output.transpose(1, 2).flatten(2)

    model = make_stack(compute_attention, accelerator, dtype=HALF)
    assert_matches_plain(model, make_batch(accelerator, 32, length, 256, dtype=HALF), mode, repeatable=False)
