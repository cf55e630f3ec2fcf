"""`OffloadModel` replaces FairScale's, without its bugs."""

import copy

import pytest
import torch
from helpers import Transformer, allocated, assert_identical, measure_allocator_peak, tokens
from torch import nn

import lowtide

pytestmark = pytest.mark.filterwarnings("error")


def create_model(depth=12, width=128):
    blocks = (nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Dropout(0.1)) for _ in range(depth))
    return nn.Sequential(nn.Embedding(256, width), *blocks, nn.Linear(width, 1))


def collect_results(model, forward):
    results = []
    for index in range(3):
        torch.manual_seed(index)
        model.zero_grad()
        (output := forward()).square().mean().backward()
        results += [output, *(weight.grad for weight in model.parameters())]
    return results


def run_layer_by_layer(model, ids, microbatches):
    parts = ids.chunk(microbatches)
    for layer in model:
        parts = [layer(part) for part in parts]
    return torch.cat(parts)


@pytest.mark.parametrize(("checkpoint", "microbatches"), [(False, 1), (True, 1), (True, 3), (False, 2)])
def test_same_bits_as_layer_by_layer_on_the_device(accelerator, checkpoint, microbatches):
    model, ids = create_model(4), tokens("cpu", 8, 4)
    resident = copy.deepcopy(model).to(accelerator)
    offloaded = lowtide.OffloadModel(model, accelerator, torch.device("cpu"), 3, checkpoint, microbatches)
    expected = collect_results(resident, lambda: run_layer_by_layer(resident, ids.to(accelerator), microbatches))
    assert_identical(collect_results(offloaded, lambda: offloaded(ids)), expected)


@pytest.mark.parametrize("checkpoint", [False, True])
def test_microbatches_under_autocast_share_its_cached_casts(accelerator, cached_casts, checkpoint):
    model, ids = create_model(2), tokens("cpu", 8, 4)
    model.insert(2, model[1])
    resident, autocast = copy.deepcopy(model).to(accelerator), torch.autocast(accelerator.type, torch.bfloat16)
    offloaded = lowtide.OffloadModel(model, accelerator, checkpoint_activation=checkpoint, num_microbatches=4)
    actual = collect_results(offloaded, autocast(lambda: offloaded(ids)))
    assert_identical(
        actual, collect_results(resident, autocast(lambda: run_layer_by_layer(resident, ids.to(accelerator), 4)))
    )


def test_activations_and_weights_are_really_freed(accelerator):
    ids, retained_bytes = tokens("cpu", 8, 64), {}
    activation, start = ids.numel() * 128 * 4, allocated(accelerator)
    for checkpoint in (False, True):
        model = lowtide.OffloadModel(create_model(), accelerator, checkpoint_activation=checkpoint)
        for _ in range(3):
            loss = model(ids).sum()
            retained_bytes[checkpoint] = allocated(accelerator) - start
            loss.backward()
            del loss
            assert allocated(accelerator) == start
    assert retained_bytes[False] > 24 * activation and retained_bytes[True] < 2 * activation


@pytest.mark.parametrize("checkpoint", [False, True])
def test_one_transfer_serves_all_microbatches(accelerator, checkpoint):
    if accelerator.type != "sim":
        pytest.skip("needs the simulated device's counters")
    model, ids = create_model(width=512), tokens("cpu", 4, 1)
    weights, start = sum(weight.nbytes for weight in model.parameters()), allocated(accelerator)
    model = lowtide.OffloadModel(model, accelerator, checkpoint_activation=checkpoint, num_microbatches=4)
    for _ in range(2):
        before = torch.sim.bytes_copied()
        assert measure_allocator_peak(accelerator, lambda: model(ids).sum().backward()) - start < weights / 2
    uploaded, downloaded = (
        after_bytes - before_bytes for after_bytes, before_bytes in zip(torch.sim.bytes_copied(), before)
    )
    assert uploaded <= 2.05 * weights and downloaded <= 1.05 * weights


@pytest.mark.parametrize("slices", [1, 3, 5, 50])
@pytest.mark.filterwarnings("ignore")
def test_state_dict_has_fairscales_keys(accelerator, slices, monkeypatch):
    monkeypatch.setattr(torch.jit, "script", lambda function: function, raising=False)  # FairScale calls it on import
    fairscale = pytest.importorskip("fairscale.experimental.nn.offload")
    model = create_model(6)
    split = fairscale._split(copy.deepcopy(model), slices)
    expected = [
        f"_model.{i}.model_shard.{key}" for i, part in enumerate(split) for key in nn.Sequential(*part).state_dict()
    ]
    assert list(lowtide.OffloadModel(model, accelerator, num_slices=slices).state_dict()) == expected


def test_lists_keywords_and_other_modules(device):
    model, ids = Transformer(depth=2, dropout=0), tokens("cpu", 4, 8)
    resident, device_ids = copy.deepcopy(model).to(device), ids.to(device)
    listed = lowtide.OffloadModel([model.embed, model.blocks, model.head], device)
    assert_identical([listed(ids)], [resident(device_ids)])
    whole = copy.deepcopy(lowtide.OffloadModel(model, str(device)).to(device))
    assert_identical([whole(ids, labels=ids)], [resident(device_ids, device_ids)])
    with pytest.raises(lowtide.LowtideError, match="scalar"):
        lowtide.OffloadModel(model, device, num_microbatches=2)(ids, labels=ids)


@pytest.mark.parametrize(
    ("change", "message"),
    [({"model": None}, "model must"), ({"device": None}, "not a device"), ({"num_microbatches": 0}, "1 or more")],
)
def test_bad_arguments(accelerator, change, message):
    with pytest.raises(lowtide.LowtideError, match=message):
        lowtide.OffloadModel(**{"model": create_model(1), "device": accelerator} | change)
