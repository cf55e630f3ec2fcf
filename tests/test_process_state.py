"""After `remove`, or the garbage collection of the last fitted model, the process is as it was before `fit`.

Other tests leave fitted models behind, so the scenarios run in one fresh process: this file as a script.
"""

import copy
import gc
import importlib
import os
import platform
import signal
import subprocess
import sys

import pytest
import torch
from helpers import Transformer, tokens
from torch import nn

import lowtide
from lowtide import _torch, devices
from lowtide.patches import Patch, replace_attributes


def get_process_state():
    """Everything by name. The attributes are compared by identity."""
    optimizer_module = importlib.import_module("torch.optim.optimizer")
    namespaces = [
        *(torch, torch.Tensor, torch.UntypedStorage, torch.utils.dlpack, torch._functorch.utils),
        *(torch.autograd.graph, torch.autograd.Function, type(torch.autograd.Function), _torch.FunctionBase),
        *(torch.utils.checkpoint, torch.utils.checkpoint.CheckpointFunction, nn.parallel.distributed._DDPSink),
        *(torch.amp.GradScaler, torch.optim.Optimizer, optimizer_module, nn.Module, nn.modules.module, nn.functional),
    ]
    state = {"SIGINT": signal.getsignal(signal.SIGINT), "gc": (gc.isenabled(), gc.get_threshold(), [*gc.callbacks])}
    state["modes"] = (_torch.get_active_modes(), _torch.get_function_modes(), _torch.has_saved_tensor_hooks())
    for namespace in namespaces:
        for name, value in vars(namespace).items():
            if name.startswith("_global_") and isinstance(value, dict):
                state[namespace.__name__, name] = list(value.values())
            elif hasattr(type(value), "__get__") or callable(value):
                state[namespace.__name__, name] = id(value)
    return state


def find_changes(expected):
    actual = get_process_state()
    return [name for name in {**expected, **actual} if actual.get(name) != expected.get(name)]


def maps_small_blocks():
    """Whether glibc's mmap threshold is below 1 MiB. Free chunks of the heap serve the first blocks in any case."""
    free_bytes = devices._get_mallinfo()().after[0]  # fordblks
    blocks = [torch.empty(1 << 20, dtype=torch.uint8) for _ in range((free_bytes >> 20) + 32)]
    mapped_bytes = devices._get_mallinfo()().mapped
    del blocks
    return mapped_bytes - devices._get_mallinfo()().mapped > 16 << 20


def train(model, step_count):
    optimizer, ids = torch.optim.SGD(model.parameters(), 0.1), tokens("cpu", 4, 64)
    for _ in range(step_count):
        loss = model(ids, ids)
        loss.backward()
        optimizer.step()
    return loss


def make_model():
    return Transformer(depth=1, width=32, vocabulary=2048)


def check_scenarios():
    if not torch.cuda.is_available():
        import simdev  # noqa: F401
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores the signal
    train(make_model(), 1)  # torch imports and patches some of its own modules on first use
    expected = get_process_state()
    is_glibc = platform.libc_ver()[0] == "glibc"
    scenarios = {
        "plain": ("auto", {}, 6),
        "first step only": ("auto", {}, 1),
        "recomputed": ("min", {"exact": True}, 2),
        "tiled": ("min", {}, 2),
        "streamed": ("auto", {"stream_to": "cuda" if torch.cuda.is_available() else "sim"}, 2),
    }
    for name, (budget, options, step_count) in scenarios.items():
        for ending in ("remove", "collect"):
            model = lowtide.fit(make_model(), budget, **options)
            loss = train(model, step_count)  # its graph references lowtide's objects
            assert lowtide.report(model).tiled == (name == "tiled")
            assert find_changes(expected), name
            assert name != "first step only" or not is_glibc or maps_small_blocks()
            if ending == "remove":
                lowtide.remove(model)
            else:
                del model
                gc.collect()
            assert not (changes := find_changes(expected)), (name, ending, changes)
            assert not (is_glibc and maps_small_blocks()), (name, ending)
            del loss

    original = lowtide.fit(make_model())
    duplicate = copy.deepcopy(original)
    duplicate.blocks(torch.ones(1, 8, 32)).sum().backward()
    lowtide.remove(original)
    assert find_changes(expected), "the copy is still fitted"
    lowtide.remove(duplicate)
    assert not (changes := find_changes(expected)), changes


def test_remove_and_garbage_collection_restore_the_process():
    environment = {name: value for name, value in os.environ.items() if not name.startswith("MALLOC_")}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    subprocess.run([sys.executable, __file__], env=environment, check=True, timeout=110)


@pytest.mark.parametrize("kind", ["optimizer", "module"])
def test_a_global_hook_can_be_removed_while_torch_iterates(kind):
    if kind == "optimizer":
        register, trigger = _torch.on_optimizer_step, torch.optim.SGD([torch.ones(1)], 0.1).step
    else:
        register, trigger = _torch.on_module_registration, lambda: nn.Sequential(nn.Identity())
    calls = []
    gc.collect()
    expected = get_process_state()
    with register(lambda *_: removed.remove()):
        removed = register(lambda *_: calls.append("removed"))
        with register(lambda *_: calls.append("kept")):
            trigger()
    gc.collect()
    assert calls == ["kept"]
    assert not find_changes(expected)


def test_undoing_a_patch_keeps_a_later_assignment_by_other_code():
    class Target:
        first = second = "original"

    @Patch
    def patch():
        with replace_attributes([(Target, "first", "patched"), (Target, "second", "patched")]):
            yield

    patch.retain(owner := Target())
    Target.second = "assigned later"
    del owner
    assert (Target.first, Target.second) == ("original", "assigned later")


if __name__ == "__main__":
    check_scenarios()
