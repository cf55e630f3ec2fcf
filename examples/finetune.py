"""Fine-tune a pretrained language model three ways, and compare peak memory, step time and loss."""

import argparse
import gc
import statistics
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers
from rich.console import Console
from rich.progress import track
from rich.table import Table
from torch.utils.checkpoint import checkpoint

import lowtide

MIB = 1 << 20


def load_model(name):
    device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device).train()


def load_batches(options):
    """By default the text is the Python language reference, which comes with Python."""
    text = options.text.expanduser().read_text("utf-8") if options.text else "\n".join(topics.values())
    ids = transformers.AutoTokenizer.from_pretrained(options.model)(text, return_tensors="pt").input_ids[0]
    needed = options.steps * options.batch * options.length
    if len(ids) < needed:
        raise ValueError(f"The text has {len(ids):,} tokens, but these steps need {needed:,}.")
    return ids[:needed].view(options.steps, options.batch, options.length)


def checkpoint_every_block(model):
    for block in model.modules():
        if isinstance(block, transformers.GradientCheckpointingLayer):
            block.forward = lambda *args, run=block.forward, **kwargs: checkpoint(
                run, *args, use_reentrant=False, **kwargs
            )
    return model


def train(label, model, batches):
    """An ordinary training loop. Returns the peak of forward and backward, the step time and the last loss."""
    gc.collect()  # the checkpointed model's blocks are in reference cycles, and would count towards the next peak
    torch.manual_seed(0)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
    steps = []
    for ids in track(batches.to(model.device), f"{label:12}"):
        with lowtide.measure() as measured:
            loss = model(ids, labels=ids, use_cache=False).loss
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        steps.append(measured)
    steady_steps = steps[2:] or steps  # lowtide measures in its first step and plans in its second
    return max(step.peak for step in steps), statistics.median(step.seconds for step in steady_steps), loss.item()


def compare(options):
    batches = load_batches(options)
    results = {"plain": train("plain", load_model(options.model), batches)}
    results["checkpointed"] = train("checkpointed", checkpoint_every_block(load_model(options.model)), batches)

    budget = options.budget or results["checkpointed"][0]
    model = lowtide.fit(load_model(options.model), budget, offload=options.offload)  # the one added line
    results["lowtide"] = train("lowtide", model, batches)

    print(f"\n{lowtide.report(model)}\n")
    table = Table("", "Peak", "Step time", "Last loss")
    for label, (peak, seconds, loss) in results.items():
        table.add_row(label, f"{peak / MIB:,.0f} MiB", f"{seconds:.2f} s", f"{loss:.6f}")
    Console().print(table)


def positive_integer(text):
    if int(text) < 1:
        raise ValueError
    return int(text)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub id or a directory")
    parser.add_argument("--text", type=Path, help="a UTF-8 file to train on")
    parser.add_argument("--budget", help="such as 3GiB. Default: the peak that checkpointing reaches")
    parser.add_argument("--offload", default="auto", help="auto, host, disk or none")
    parser.add_argument("--steps", type=positive_integer, default=4)
    parser.add_argument("--batch", type=positive_integer, default=2)
    parser.add_argument("--length", type=positive_integer, default=256)
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        # Validate the options early.
        lowtide.fit(torch.nn.Identity(), options.budget or "auto", offload=options.offload)
        compare(options)
    except (lowtide.LowtideError, OSError, ValueError) as error:
        parser.exit(1, f"error: {error}\n")


if __name__ == "__main__":
    main()
