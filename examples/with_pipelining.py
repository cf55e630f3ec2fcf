"""torch's pipelines: torchrun --nproc-per-node 2 examples/with_pipelining.py [gpipe|1f1b|zero-bubble]"""

import sys

import tiny
import torch
from torch.distributed import pipelining

import lowtide

device, rank = tiny.init_distributed(), torch.distributed.get_rank()
torch.manual_seed(0)
part = torch.nn.Sequential(*tiny.build_layers()[4 * rank : 4 * rank + 4]).to(device)
lowtide.fit(part, tiny.parse_budget("50MiB"))  # the one added line

stage = pipelining.PipelineStage(part, rank, 2, device)
if "zero-bubble" in sys.argv:
    schedule = pipelining.ScheduleInterleavedZeroBubble([stage], 4, loss_fn=tiny.compute_loss)
else:
    schedule = (pipelining.Schedule1F1B if "1f1b" in sys.argv else pipelining.ScheduleGPipe)(
        stage, 4, tiny.compute_loss
    )

optimizer = torch.optim.AdamW(part.parameters())
for ids in tiny.make_batch(3 * 16).to(device).split(16):
    if stage.is_first:
        schedule.step(ids)
    else:
        schedule.step(target=ids)
    optimizer.step()
    optimizer.zero_grad()
if stage.is_first:
    print(lowtide.report(part))
