"""Tiling in real architectures, none of which lowtide knows by name."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lowtide
from lowtide.attach import get_attachment

transformers = pytest.importorskip("transformers")
VOCABULARY = 4096
DECODER = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
T5 = {"d_model": 64, "d_ff": 256, "d_kv": 16, "num_heads": 4, "num_layers": 2}
CONFIGS = {
    "llama": ("CausalLM", DECODER),
    "gemma2": ("CausalLM", DECODER | {"head_dim": 16, "final_logit_softcapping": 2.0}),
    "cohere": ("CausalLM", DECODER | {"bos_token_id": 1, "eos_token_id": 2}),
    "qwen3": ("CausalLM", DECODER | {"head_dim": 16, "tie_word_embeddings": True}),
    "gpt2": ("CausalLM", {"vocab_size": VOCABULARY, "n_embd": 64, "n_layer": 2, "n_head": 4}),
    "t5": ("Seq2SeqLM", {"vocab_size": VOCABULARY, "decoder_start_token_id": 0} | T5),
    "bert": ("MaskedLM", DECODER),
}


def build_model(name):
    task, options = CONFIGS[name]
    config = transformers.AutoConfig.for_model(name, **options)
    return getattr(transformers, f"AutoModelFor{task}").from_config(config).train()


def make_batch():
    ids = torch.randint(5, VOCABULARY, (4, 128), generator=torch.Generator().manual_seed(0))
    return {"input_ids": ids, "labels": ids.masked_fill(ids % 4 == 0, -100)}


def compute_gradients(model, loss):
    model.zero_grad()
    torch.manual_seed(0)
    (value := loss(model)).backward()
    return value.item(), torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])


def assert_tiled_within_rounding(model, loss, prepare=lambda model: model):
    """Returns the notes. The error against float64 is at most 1.1 times plain PyTorch's."""
    reference = compute_gradients(copy.deepcopy(model).double(), loss)[1]
    value, plain = compute_gradients(prepare(copy.deepcopy(model)), loss)
    fitted = prepare(lowtide.fit(copy.deepcopy(model), "min"))
    for _ in range(2):
        tiled_value, tiled = compute_gradients(fitted, loss)
        assert tiled_value == pytest.approx(value, rel=2 * torch.finfo(plain.dtype).eps)
        assert (tiled - reference).norm() <= 1.1 * (plain - reference).norm() < 0.1 * reference.norm()
    notes = get_attachment(fitted).last_result.profile.tiling.notes
    assert "tiled, " in notes[-1] and "not tiled" not in notes[-1], notes
    return notes


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", CONFIGS)
def test_the_head_and_the_mlps_are_tiled(name, dtype):
    model = build_model(name).to(dtype)
    notes = assert_tiled_within_rounding(model, lambda m: m(**make_batch()).loss)
    assert any(word in notes[-1] for word in ("lm_head", "predictions"))
    # T5 has dropout inside its MLP.
    assert name == "t5" or any(f"{layer}: tiled" in note for note in notes for layer in ("gate_proj", "c_fc", "dense"))


def test_a_loss_over_the_items_of_several_batches():
    assert_tiled_within_rounding(
        build_model("llama"), lambda m: m(**make_batch(), num_items_in_batch=torch.tensor(999)).loss
    )


def test_preference_and_policy_losses():
    ids = make_batch()["input_ids"]

    def loss(model):
        logits = model(ids, logits_to_keep=97).logits[:, :-1] / 0.9
        chosen, rejected = logits.log_softmax(-1).gather(-1, ids[:, -96:, None]).mean((1, 2)).chunk(2)
        return -F.logsigmoid(chosen - rejected).mean()

    assert_tiled_within_rounding(build_model("qwen3").bfloat16(), loss)


def test_accelerates_mixed_precision():
    operations = pytest.importorskip("accelerate.utils")

    def prepare(model):
        model.forward = operations.convert_outputs_to_fp32(torch.autocast("cpu")(model.forward))
        return model

    def loss(model):
        ids = make_batch()["input_ids"]
        return F.cross_entropy(model(ids).logits[:, :-1].transpose(1, 2), ids[:, 1:])

    assert_tiled_within_rounding(build_model("llama"), loss, prepare)


@pytest.mark.parametrize("targets", [["q_proj"], ["lm_head", "up_proj", "down_proj"]], ids=["frozen", "adapted"])
def test_lora(targets):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=4, target_modules=targets, init_lora_weights=False)
    model = peft.get_peft_model(build_model("llama").bfloat16(), config)
    assert_tiled_within_rounding(model, lambda m: m(**make_batch()).loss)


class HandWritten(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.norm = nn.Embedding(VOCABULARY, 64), nn.LayerNorm(64)
        self.blocks = nn.ModuleList(nn.TransformerEncoderLayer(64, 4, 256, 0.0, batch_first=True) for _ in range(2))

    def forward(self, ids):
        x = self.tokens(ids)
        for block in self.blocks:
            x = block(x)
        logits = self.norm(x) @ self.tokens.weight.T / 8
        return logits, F.cross_entropy(logits.view(-1, logits.size(-1)), ids.roll(-1, 1).view(-1), ignore_index=-1)


def test_a_hand_written_model():
    notes = assert_tiled_within_rounding(HandWritten(), lambda m: m(make_batch()["input_ids"])[1])
    assert len(notes) == 2


@pytest.mark.parametrize("name", ["gemma2", "bert"])
def test_the_logits_are_there_after_the_optimizer(name):
    model = build_model(name).eval()
    expected = model(**make_batch()).logits
    optimizer = torch.optim.AdamW(lowtide.fit(model, "min").parameters(), 0.1, fused=True)
    output = model(**make_batch())
    output.loss.backward()
    optimizer.step()
    torch.testing.assert_close(output.logits, expected)
