"""torch's own OpInfo and ModuleInfo samples must give plain PyTorch's bits under `fit` and `checkpoint`.

By default this runs the operators that depend on dispatch modes and a seeded few of the others.
LOWTIDE_ALL_OPERATORS=1 runs them all.
"""

import copy
import gc
import os
import random
import warnings

import pytest
import torch
from helpers import assert_identical
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

import lowtide

RUNS_ALL = bool(os.environ.get("LOWTIDE_ALL_OPERATORS"))
SAMPLE_COUNT = 5 if RUNS_ALL else 3
MODE_DEPENDENT = """cumprod linalg.cond linalg.det linalg.eigvals linalg.eigvalsh linalg.matrix_norm linalg.svdvals
masked_fill matmul max nn.functional.cross_entropy nn.functional.ctc_loss prod""".split()
UNINITIALIZED = "empty empty_like empty_permuted empty_strided new_empty new_empty_strided resize_ resize_as_".split()
SLOW = ["grid_sampler_3d"]


@pytest.fixture(scope="module")
def sample_databases():
    pytest.importorskip("expecttest")
    frozen = torch.backends.flags_frozen()
    from torch.testing._internal.common_methods_invocations import op_db
    from torch.testing._internal.common_modules import module_db

    torch.backends.flags_frozen.__globals__[
        "__allow_nonbracketed_mutation_flag"
    ] = not frozen  # the import freezes them
    gc.freeze()  # as in conftest, for the objects that these imports made
    return op_db, module_db


def select(items, count):
    items = list(items)
    return random.Random(0).sample(items, min(count, len(items)))


def get_floats(tree):
    tensors = [leaf for leaf in tree_leaves(tree) if torch.is_tensor(leaf) and leaf.layout is torch.strided]
    return [tensor for tensor in tensors if tensor.is_floating_point() or tensor.is_complex()]


class SampleModel(nn.Module):
    """Calls `function` on tensors that replay must rebuild. `usage` selects how its result is differentiated."""

    def __init__(self, function, usage):
        super().__init__()
        self.function, self.usage, self.scale = function, usage, nn.Parameter(torch.ones(()))

    def prepare_input(self, tensor):
        if not tensor.requires_grad or tensor.layout is not torch.strided:
            return tensor
        return tensor.detach() if self.usage == "detached" else tensor * self.scale

    def forward(self, args, kwargs):
        args, kwargs = tree_map_only(torch.Tensor, self.prepare_input, (args, kwargs))
        results = get_floats(self.function(*args, **kwargs))
        loss = sum((result * self.scale).sin().abs().sum() for result in [self.scale, *results])
        if self.usage in ("grad", "create_graph"):
            inputs = [self.scale, *(tensor for tensor in get_floats((args, kwargs)) if tensor.requires_grad)]
            options = {"retain_graph": True, "create_graph": self.usage == "create_graph", "allow_unused": True}
            results += (gradients := get_floats(torch.autograd.grad(loss, inputs, **options)))
            loss = loss + sum((gradient * self.scale).sin().abs().sum() for gradient in gradients)
        return loss, results


def run_sample(function, usage, sample, prepare):
    def copy_tensor(tensor):
        return tensor.detach().clone().requires_grad_(tensor.requires_grad)

    model = SampleModel(copy.deepcopy(function) if isinstance(function, nn.Module) else function, usage)
    args, kwargs = tree_map_only(torch.Tensor, copy_tensor, sample)
    torch.default_generator.manual_seed(0)
    loss, results = prepare(model)(args, kwargs)
    results = [result.detach().clone() for result in results]
    loss.backward()
    gradients = [tensor.grad for tensor in (*model.parameters(), *get_floats((args, kwargs)))]
    return [loss, *results, *(None if each is None else each.to_dense() for each in gradients), *model.buffers()]


def find_differences(name, function, samples):
    entry_points = {
        "checkpoint": lowtide.checkpoint_wrapper,
        "fit": lambda model: lowtide.fit(model, "min", exact=True),
    }
    for index, sample in enumerate(samples):
        for usage in ("backward", "detached", "grad", "create_graph"):
            try:
                expected = run_sample(function, usage, sample, lambda model: model)
                assert_identical(run_sample(function, usage, sample, lambda model: model), expected)
            except (AssertionError, RuntimeError, TypeError, ValueError):
                continue  # plain PyTorch does not support this usage, or is not repeatable
            for entry_point in entry_points if index == 0 and usage == "backward" else ["checkpoint"]:
                try:
                    assert_identical(run_sample(function, usage, sample, entry_points[entry_point]), expected)
                except Exception as error:
                    yield f"{name}, sample {index}, {usage}, {entry_point}: {error!r:.150}"
                else:
                    yield None


def assert_no_differences(outcomes):
    with warnings.catch_warnings(action="ignore"):
        outcomes = list(outcomes)
    assert outcomes and not any(outcomes), "\n".join(filter(None, outcomes))


def test_operator_samples(sample_databases):
    def generate_outcomes(info):
        torch.default_generator.manual_seed(0)
        samples = info.sample_inputs_func(info, "cpu", torch.float32, info.supports_autograd)
        name = f"{info.name} {info.variant_test_name}".strip()
        calls = [([each.input, *each.args], each.kwargs) for each in select(samples, SAMPLE_COUNT)]
        return find_differences(name, info.op, calls)

    infos = [info for info in sample_databases[0] if info.supports_dtype(torch.float32, "cpu")]
    infos = [info for info in infos if info.name not in UNINITIALIZED + SLOW * (not RUNS_ALL)]
    if not RUNS_ALL:
        infos = [info for info in infos if info.name in MODE_DEPENDENT] + select(infos, 10)
    assert_no_differences(outcome for info in infos for outcome in generate_outcomes(info))


def test_module_samples(sample_databases):
    def generate_outcomes(info):
        torch.default_generator.manual_seed(0)
        inputs = info.module_inputs_func(info, device="cpu", dtype=torch.float32, requires_grad=True, training=True)
        for each in select((each for each in inputs if each.forward_input), SAMPLE_COUNT):
            module = info.module_cls(*each.constructor_input.args, **each.constructor_input.kwargs)
            yield from find_differences(info.name, module, [(each.forward_input.args, each.forward_input.kwargs)])

    infos = [info for info in sample_databases[1] if not info.is_lazy]
    assert_no_differences(
        each for info in (infos if RUNS_ALL else select(infos, 3)) for each in generate_outcomes(info)
    )
