"""DDP, FSDP2 or tensor parallelism: torchrun --nproc-per-node 2 examples/with_parallelism.py [ddp|fsdp|tensor]"""

import sys

import tiny
import torch
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import lowtide

device = tiny.init_distributed()
mesh = torch.distributed.init_device_mesh(device.type, (torch.distributed.get_world_size(),))
torch.manual_seed(0)
model = torch.nn.Sequential(*tiny.build_layers()).to(device)
blocks = list(model)[1:-1]

if "tensor" in sys.argv:  # every rank sees the same batches
    for block in blocks:
        parallelize_module(block, mesh, {"linear1": ColwiseParallel(), "linear2": RowwiseParallel()})
elif "fsdp" in sys.argv:
    torch.manual_seed(mesh.get_rank())
    for module in (*blocks, model):
        fully_shard(module, mesh=mesh)
else:
    torch.manual_seed(mesh.get_rank())
    model = torch.nn.parallel.DistributedDataParallel(model)
lowtide.fit(model, tiny.parse_budget("60MiB"))  # the one added line

optimizer = torch.optim.AdamW(model.parameters(), foreach=False)
for _ in range(3):
    ids = tiny.make_batch().to(device)
    tiny.compute_loss(model(ids), ids).backward()
    optimizer.step()
    optimizer.zero_grad()
if mesh.get_rank() == 0:
    print(lowtide.report(model))
