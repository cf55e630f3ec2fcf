"""DDP and FSDP2 on one NCCL rank, whose communication has streams of its own."""

import contextlib

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from cuda_comparison import assert_matches_plain, make_batch, make_stack, requires_cuda
from torch import nn

pytestmark = requires_cuda
with_each_offload = pytest.mark.parametrize("offload", [None, "host"])


@pytest.fixture(scope="module", autouse=True)
def process_group():
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
        dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
        yield
        dist.destroy_process_group()


@with_each_offload
def test_ddp_under_autocast(accelerator, offload):
    model, batch = make_stack(F.gelu, accelerator, depth=8), make_batch(accelerator, 8192, 256)
    wrap = nn.parallel.DistributedDataParallel
    assert_matches_plain(model, batch, "min", lambda: torch.autocast("cuda", torch.bfloat16), wrap, offload=offload)


@with_each_offload
def test_fsdp2_with_mixed_precision(accelerator, offload):
    from torch.distributed._composable.fsdp import MixedPrecisionPolicy, fully_shard

    def shard_model(model):
        for module in (*model, model):
            fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(param_dtype=torch.bfloat16))
        return model

    mesh = dist.device_mesh.init_device_mesh("cuda", (1,))
    model, batch = make_stack(F.gelu, accelerator, depth=8), make_batch(accelerator, 8192, 256)
    assert_matches_plain(model, batch, "min", contextlib.nullcontext, shard_model, offload=offload)
