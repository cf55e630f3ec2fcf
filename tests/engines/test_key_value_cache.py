"""A fitted transformers model creates and uses its key-value cache exactly as the plain one does."""

import pytest
import torch
from engine_rig import assert_fits_with_same_bits
from helpers import assert_same_as_plain, tokens
from torch import nn

import lowtide

transformers = pytest.importorskip("transformers")

LAYER_COUNT, WIDTH = 4, 64


def make_llama():
    sizes = {"hidden_size": WIDTH, "intermediate_size": 2 * WIDTH, "num_hidden_layers": LAYER_COUNT}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=256, num_attention_heads=2, **sizes))


def make_step(**keywords):
    def run_step(model):
        model.zero_grad()
        loss = model(ids := tokens("cpu", 2, 32), labels=ids, **keywords).loss
        loss.backward()
        return loss

    return run_step


class PrefixModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.llama = make_llama()

    def forward(self, ids, labels):
        cache = self.llama(ids[:, :16]).past_key_values
        return self.llama(ids[:, 16:], past_key_values=cache, labels=labels[:, 16:])


@pytest.mark.parametrize("budget", ["auto", "min"])
@pytest.mark.parametrize("checkpointing", [False, True])
def test_non_consecutive_position_ids_are_masked_as_without_lowtide(budget, checkpointing):
    model, run_step = make_llama(), make_step(position_ids=2 * torch.arange(32).expand(2, 32))
    if checkpointing:
        model.gradient_checkpointing_enable()
    fitted = assert_same_as_plain(model, run_step, lambda m: lowtide.fit(m, budget, exact=True), steps=6)
    assert (fitted(tokens("cpu", 2, 32)).past_key_values is None) == checkpointing


def test_verify_uses_the_cache_on_both_sides():
    model = lowtide.fit(make_llama(), "min", exact=True)
    run_step = make_step(position_ids=(torch.arange(32) % 8).expand(2, 32))
    assert not lowtide.verify(model, lambda: run_step(model)).unrepeatable


@pytest.mark.parametrize("budget", ["auto", "min"])
@pytest.mark.parametrize("fit_inner", [False, True], ids=["one step", "two steps"])
def test_a_forward_continues_from_the_cache_of_a_prefix(budget, fit_inner):
    def fit_model(model):
        lowtide.fit(model.llama if fit_inner else model, budget, exact=True)
        return model

    assert_same_as_plain(PrefixModel(), make_step(), fit_model)


@pytest.mark.parametrize("keeps_output", [False, True])
def test_the_budget_includes_the_cache(keeps_output):
    def train(run):
        model, ids = run.fit(make_llama()), tokens("cpu")
        for _ in range(3):
            model.zero_grad()
            with run.track_memory():
                output = model(ids, labels=ids)
                output = output if keeps_output else {"loss": output.loss}
                output["loss"].backward()
                del output
        return [parameter.grad for parameter in model.parameters()]

    assert_fits_with_same_bits(train, 0.5)


@pytest.mark.parametrize("use_cache", [True, False])
def test_the_report_and_budget_error_name_use_cache(use_cache):
    model, ids = lowtide.fit(make_llama(), "min", exact=True), tokens("cpu")
    cache_size = f"{2 * LAYER_COUNT * ids.numel() * WIDTH * 4 / 2**20:.1f} MiB"
    for _ in range(2):
        model(ids, labels=ids, use_cache=use_cache).loss.backward()
    with pytest.raises(lowtide.BudgetError) as caught:
        lowtide.fit(make_llama(), "3MiB", exact=True)(ids, labels=ids, use_cache=use_cache).loss.backward()
    for text in (" ".join(lowtide.report(model).notes), str(caught.value)):
        assert ("use_cache=False" in text and cache_size in text) == use_cache, text
