"""Trains in a process of its own, under a limit that the system enforces. Prints each step's loss.

usage: capped.py AS|DATA|FSIZE MIB [OPTIONS_OF_FIT_AS_JSON]
"""

import json
import resource
import sys

import psutil
import torch
from helpers import MIB, Transformer, tokens, train_step

import lowtide


def generate_losses(model, prepare=lambda: None):
    optimizer = torch.optim.AdamW(model.parameters())
    train_step(model, tokens("cpu", 1, 8))  # torch loads what it needs
    optimizer.step()
    prepare()
    for rows in (24, 24, 32):
        yield train_step(model, tokens("cpu", rows)).item()
        optimizer.step()


def create_model():
    torch.manual_seed(0)
    return Transformer(depth=16, width=32)


def main(kind, limit_mib, options=None):
    def prepare():
        used = psutil.Process().memory_info()
        limit = {"AS": used.vms, "DATA": used.data, "FSIZE": 0}[kind] + int(limit_mib) * MIB
        resource.setrlimit(getattr(resource, f"RLIMIT_{kind}"), (limit, limit))
        if options:
            lowtide.fit(model, **json.loads(options))

    torch.set_num_threads(1)
    model = create_model()
    print(json.dumps(list(generate_losses(model, prepare))))


if __name__ == "__main__":
    main(*sys.argv[1:])
