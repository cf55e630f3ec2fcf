"""The ranks on one host share its memory and its disk."""

import os

import pytest

from lowtide import devices
from lowtide.fitting.budget import Budget
from lowtide.offload.disk import DiskBackend
from lowtide.offload.manager import OffloadManager, OffloadSettings

GIB = 1 << 30


@pytest.mark.parametrize(
    ("variable", "value"),
    [("LOCAL_WORLD_SIZE", "4"), ("LOCAL_SIZE", "4"), ("SLURM_STEP_TASKS_PER_NODE", "4(x2)")],
)
def test_each_of_four_ranks_takes_a_quarter(accelerator, monkeypatch, tmp_path, variable, value):
    monkeypatch.setattr(devices, "get_free_and_total", lambda device: (40 * GIB, 80 * GIB))
    disk = os.statvfs_result((4096, 4096, 80 * GIB // 4096, 41 * GIB // 4096, 41 * GIB // 4096, 0, 0, 0, 0, 0))
    monkeypatch.setattr(os, "fstatvfs", lambda _: disk)

    def get_capacities():
        budgets = [Budget.parse(budget).get_bytes(devices.CPU, 0) for budget in ("auto", "50%")]
        return [
            *budgets,
            DiskBackend(tmp_path).get_capacity(),
            OffloadManager(OffloadSettings("host"))._get_backends(accelerator)[0].get_capacity(),
        ]

    single_rank = get_capacities()
    assert single_rank[2] == 40 * GIB  # 1 GiB of the disk is reserved
    monkeypatch.setenv(variable, value)
    assert [4 * size for size in get_capacities()] == pytest.approx(single_rank, rel=0.01)
    assert Budget.parse("50%").get_bytes(accelerator, 0) == 40 * GIB
    assert Budget.parse("3GiB").get_bytes(devices.CPU, 0) == 3 * GIB
