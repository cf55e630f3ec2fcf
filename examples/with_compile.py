"""Blocks compiled by torch.compile: python examples/with_compile.py"""

import tiny
import torch

import lowtide

embedding, *blocks, head = tiny.build_layers()
model = torch.nn.Sequential(embedding, *map(torch.compile, blocks), head)
lowtide.fit(model, tiny.parse_budget("60MiB"))  # the one added line

optimizer = torch.optim.AdamW(model.parameters())
for _ in range(3):
    ids = tiny.make_batch()
    tiny.compute_loss(model(ids), ids).backward()
    optimizer.step()
    optimizer.zero_grad()
print(lowtide.report(model))
