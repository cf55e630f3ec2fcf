"""The checksum detects the changes that kernels typically make, at every size."""

import pytest
import torch

from lowtide.trace.checksum import checksums_differ, compute_checksum


def swap(x, a, b):
    x[a], x[b] = x[b].clone(), x[a].clone()


CHANGES = {
    "the first element": lambda x: x[0, 0].add_(1),
    "the last element": lambda x: x[-1, -1].add_(1),
    "one in the middle": lambda x: x[len(x) // 2, 3].add_(1),
    "every sign": torch.Tensor.neg_,
    "two neighbours": lambda x: swap(x[1], 0, 8),
    "two rows": lambda x: swap(x, 1, 2),
    "rotated halves": lambda x: x.copy_(x.roll(x.shape[1] // 2, 1)),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int8], ids=str)
@pytest.mark.parametrize("shape", [(3, 15), (4, 64), (333, 129), (4096, 64), (1024, 1024), (2049, 1024)], ids=str)
def test_changes_are_detected(shape, dtype, device):
    for name, change in CHANGES.items():
        x = (torch.randperm(shape[0] * shape[1]) % 97 + 1).view(shape).to(device, dtype)
        x[1, 0], x[1, 8] = 1, 2
        before = compute_checksum(x.untyped_storage())
        assert not checksums_differ(before, compute_checksum(x.clone().untyped_storage()))
        change(x)
        assert checksums_differ(before, compute_checksum(x.untyped_storage())), name


def test_an_empty_storage_has_a_checksum(device):
    assert not checksums_differ(*(compute_checksum(torch.empty(0, device=device).untyped_storage()) for _ in "ab"))
