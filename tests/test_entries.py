"""The submodules of a fitted model: called directly, copied, compiled, or added later."""

import copy
import pickle

import pytest
import torch
from helpers import Block, assert_identical, assert_same_as_plain, interpolate_budget, measure_allocator_peak, saved
from torch import nn
from torch.utils.checkpoint import checkpoint

import lowtide


class Recurrence(nn.Module):
    """Many operators, and no children."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(64, 64) / 8)

    def forward(self, x):
        for _ in range(12):
            x = (x @ self.weight).sin()
        return x


class OwnState(nn.Sequential):
    def __getstate__(self):
        return dict(vars(self))


def call_submodules(model):
    model.zero_grad()
    x = torch.ones(8, 128, 64, device=next(model.parameters()).device)
    for submodule in model:
        x = submodule(x)
    (loss := x.sum()).backward()
    return loss


def test_submodules_without_children_meet_the_budget(accelerator):
    model = nn.ModuleList([Recurrence(), nn.Linear(64, 64), Recurrence()]).to(accelerator)
    assert_same_as_plain(model, call_submodules, lambda fitted_copy: lowtide.fit(fitted_copy, "min", exact=True))
    budget = interpolate_budget(model, lambda: call_submodules(model), 0.7)
    lowtide.fit(model, budget, offload=None)
    assert all(measure_allocator_peak(accelerator, lambda: call_submodules(model)) <= budget for _ in range(3))


def test_a_submodule_added_later_has_an_entry_point_until_remove():
    model = lowtide.fit(nn.ModuleList([nn.Identity()]), "min", exact=True)
    model[0] = block = Block(64, 0)
    call_submodules(model)
    assert saved(model).recomputed
    lowtide.remove(model)
    assert vars(block).keys() == vars(Block(64, 0)).keys()


@pytest.mark.filterwarnings("ignore:lowtide")
@pytest.mark.skipif(torch.__version__ < "2.8", reason="older versions run eagerly under a dispatch mode")
def test_a_compiled_submodule_is_a_step_and_stays_compiled():
    model, runs = nn.ModuleList([Recurrence()]), []
    model[0].compile(backend=lambda graph, _: lambda *args: runs.append(1) or graph(*args))
    call_submodules(lowtide.fit(model, "min", exact=True))
    assert saved(model).recomputed and len(runs) == 1
    call_submodules(lowtide.remove(model))
    assert len(runs) == 2


def test_submodules_that_copy_and_pickle_themselves():
    normed = nn.utils.parametrizations.weight_norm(nn.Linear(64, 64))
    model = lowtide.fit(nn.Sequential(OwnState(Block(64, 0)), normed), "min", exact=True)
    expected = call_submodules(model)
    fitted_copy = copy.deepcopy(model)
    assert_identical([call_submodules(fitted_copy)], [expected])
    assert saved(fitted_copy).recomputed
    x = torch.ones(2, 3, 64)
    assert_identical([pickle.loads(pickle.dumps(model[0]))(x), copy.deepcopy(normed)(x)], [model[0](x), normed(x)])


def test_a_deep_copy_of_a_graph_module_is_fitted():
    fitted_copy = copy.deepcopy(lowtide.fit(torch.fx.symbolic_trace(Recurrence()), "min"))
    fitted_copy(torch.ones(64, 64)).sum().backward()
    assert saved(fitted_copy).recomputed


def test_a_recurrent_layer_is_a_step_and_still_pickles():
    model = lowtide.fit(nn.ModuleList([nn.GRU(8, 8)]), "min")
    fitted_copy = pickle.loads(pickle.dumps(model))
    fitted_copy[0](torch.ones(20, 4, 8))[0].sum().backward()
    assert saved(fitted_copy).recomputed and not lowtide.report(model).devices


@pytest.mark.parametrize("budget", ["min", "auto"])
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("wraps_model", [False, True])
def test_a_checkpoint_around_a_step_sees_the_same_saves_when_it_calls_again(budget, reentrant, wraps_model):
    def step(model):
        first, second = (model, model) if wraps_model else model
        model.zero_grad()
        x = torch.randn(64, 64, requires_grad=True)
        checkpoint(lambda x: second(first(x).cos()), x, use_reentrant=reentrant).sum().backward()
        return x.grad

    model = nn.Sequential(Recurrence(), Recurrence())
    assert_same_as_plain(model, step, lambda fitted_copy: lowtide.fit(fitted_copy, budget, exact=True))
