"""DeepSpeed: torchrun --nproc-per-node 2 examples/with_deepspeed.py [pipeline|zero2|zero3]"""

import itertools
import sys

import deepspeed
import tiny
import torch

import lowtide

device = tiny.init_distributed()
deepspeed.init_distributed(torch.distributed.get_backend())
config = {"train_micro_batch_size_per_gpu": 8, "optimizer": {"type": "AdamW", "params": {"torch_adam": True}}}
stage = 3 if "zero3" in sys.argv else 2 if "zero2" in sys.argv else 0
if stage:
    model = torch.nn.Sequential(*tiny.build_layers())
    config["zero_optimization"] = {"stage": stage, "reduce_bucket_size": 200_000}  # the default takes 2 GB
else:
    model = deepspeed.PipelineModule(tiny.build_layers(), num_stages=2, loss_fn=tiny.compute_loss)
    config |= {"gradient_accumulation_steps": 4, "pipeline": {"activation_checkpoint_interval": 1}}

engine, *_ = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)
lowtide.fit(engine, tiny.parse_budget("60MiB"))  # the one added line

for _ in range(3):
    ids = tiny.make_batch().to(device)
    if stage:
        engine.backward(tiny.compute_loss(engine(ids), ids))
        engine.step()
    else:
        engine.train_batch(itertools.repeat((ids, ids)))
if engine.global_rank == 0:
    print(lowtide.report(engine))
