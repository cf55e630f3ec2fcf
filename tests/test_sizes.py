"""Sizes with commas, as reports print them or ambiguous, and sizes that mean no limit."""

import sys

import pytest
import torch
from helpers import MIB

from lowtide import LowtideError, fit
from lowtide.sizes import format_size, parse_size


@pytest.mark.parametrize(
    ("text", "nbytes"),
    [(format_size(1818 * MIB), 1818 * MIB), ("24,576MiB", 24576 * MIB), ("2,000,000,000", 2 * 10**9)],
)
def test_commas_between_thousands(text, nbytes):
    assert parse_size(text, "budget") == nbytes


@pytest.mark.parametrize("text", ["1,5 GiB", "1,500 GB", "0,500 MB", "1.024,5 MiB", "1,000.5,0 MiB"])
def test_an_ambiguous_comma_raises(text):
    with pytest.raises(LowtideError, match="use a point"):
        parse_size(text, "budget")


@pytest.mark.parametrize("size", [1e30, 2**63, sys.maxsize, 10**400, "1e30 TB"], ids=lambda size: str(size)[:20])
def test_a_huge_size_means_no_limit(size):
    assert parse_size(size, "budget") == 1 << 60
    model = fit(torch.nn.Linear(4, 4), size, host_limit=size)
    model(torch.ones(2, 4)).sum().backward()
    assert model.bias.grad.tolist() == [2] * 4
