"""The models in `stored/*-v1.pt`. `python stored_models.py`, with commit 5032d53's lowtide, wrote those files."""

from pathlib import Path

import torch
from torch import nn

import lowtide

DIRECTORY = Path(__file__).parent / "stored"


def build_model():
    return nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.GELU(), nn.Dropout()) for _ in "12"))


def run_step(model, device="cpu"):
    model.zero_grad()
    (loss := model(torch.randn(16, 8).to(device)).square().mean()).backward()
    return loss


def write_files():
    import simdev  # noqa: F401
    from stored_lightning import Regressor

    torch.manual_seed(0)
    models = {
        "fitted": lowtide.fit(build_model(), "min", exact=True),
        "checkpointed": nn.Sequential(*map(lowtide.checkpoint_wrapper, build_model(), (False, True))),
        "streamed": lowtide.fit(build_model(), "min", exact=True, stream_to="sim"),
        "offload-model": lowtide.OffloadModel(build_model(), "sim", num_slices=2),
        "lightning": lowtide.fit(Regressor(build_model()), "min", exact=True),
    }
    for name, model in models.items():
        run_step(model)
        model.zero_grad()
        torch.save(model, DIRECTORY / f"{name}-v1.pt")
    lowtide.report(models["fitted"]).plan.save(DIRECTORY / "plan-v1-exact.json")


if __name__ == "__main__":
    write_files()
