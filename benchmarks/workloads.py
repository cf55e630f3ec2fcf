"""The models and batches of the CPU suites."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from lowtide.bench.workload import Workload

from .graph_network import GraphNetwork, create_random_graph


def _load_pretrained(auto: str, name: str, dtype: torch.dtype = torch.float32, **options: Any) -> nn.Module:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model = getattr(transformers, auto).from_pretrained(name, dtype=dtype, **options)
    for parameter in model.parameters():  # copy out of the mapped file, whose pages would count as a step's
        parameter.data = parameter.data.clone()
    return model.train()


def make_text_batch(model: Any, rows: int, length: int, **more: Any) -> dict[str, Any]:
    ids = torch.randint(model.config.vocab_size, (rows, length), device=model.device)
    return {"input_ids": ids, "labels": ids, **more}


def make_image_batch(model: Any, count: int) -> dict[str, Any]:
    pixels = torch.randn(count, 3, 224, 224, device=model.device, dtype=model.dtype)
    return {"pixel_values": pixels, "labels": torch.randint(2, (count,), device=model.device)}


def _build_smollm2(length: int) -> Workload:
    model = _load_pretrained("AutoModelForCausalLM", "HuggingFaceTB/SmolLM2-135M", torch.bfloat16)
    return Workload(model, make_text_batch(model, 4, length, use_cache=False), ("LlamaDecoderLayer",))


def _build_gpt2() -> Workload:
    model = _load_pretrained("AutoModelForCausalLM", "openai-community/gpt2")
    return Workload(model, make_text_batch(model, 2, 512, use_cache=False), ("GPT2Block",))


def _build_bert() -> Workload:
    model = _load_pretrained("AutoModelForSequenceClassification", "google-bert/bert-base-uncased")
    return Workload(model, make_text_batch(model, 4, 256) | {"labels": torch.randint(2, (4,))}, ("BertLayer",))


def _build_vit(count: int) -> Workload:
    model = _load_pretrained("AutoModelForImageClassification", "google/vit-base-patch16-224")
    return Workload(model, make_image_batch(model, count), ("ViTLayer",))


def _build_resnet() -> Workload:
    model = _load_pretrained("AutoModelForImageClassification", "microsoft/resnet-50")
    return Workload(model, make_image_batch(model, 16), ("ResNetBottleNeckLayer",))


def _build_t5() -> Workload:
    model = _load_pretrained("AutoModelForSeq2SeqLM", "google-t5/t5-small")
    batch = make_text_batch(model, 4, 384, use_cache=False)
    return Workload(model, batch | {"labels": batch["labels"][:, :96].clone()}, ("T5Block",))


def _build_whisper(clips: int) -> Workload:
    model = _load_pretrained("AutoModelForSpeechSeq2Seq", "openai/whisper-tiny")
    batch = {"input_features": torch.randn(clips, 80, 3000), "labels": torch.randint(50000, (clips, 32))}
    return Workload(model, batch | {"use_cache": False}, ("WhisperEncoderLayer", "WhisperDecoderLayer"))


def _build_unet() -> Workload:
    from diffusers import UNet2DModel

    model = UNet2DModel(
        block_out_channels=(64, 128, 192),
        down_block_types=("DownBlock2D", "DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D", "UpBlock2D"),
    )
    batch = {"sample": torch.randn(8, 3, 64, 64), "timestep": torch.randint(1000, (8,))}
    noise = torch.randn(3, 64, 64)
    return Workload(model, batch, ("ResnetBlock2D", "Attention"), lambda out: (out.sample - noise).square().mean())


def _build_moe() -> Workload:
    from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

    config = Qwen3MoeConfig(
        vocab_size=4096,
        hidden_size=512,
        num_hidden_layers=8,
        num_attention_heads=8,
        num_key_value_heads=2,
        num_experts=8,
        num_experts_per_tok=2,
        moe_intermediate_size=256,
        output_router_logits=True,  # for the loss that balances the experts
    )
    model = Qwen3MoeForCausalLM(config).train()
    return Workload(model, make_text_batch(model, 4, 384, use_cache=False), ("Qwen3MoeDecoderLayer",))


def _build_mamba2() -> Workload:
    from transformers import Mamba2Config, Mamba2ForCausalLM

    sizes = {"hidden_size": 512, "num_heads": 16, "head_dim": 64, "state_size": 64, "n_groups": 1, "chunk_size": 64}
    model = Mamba2ForCausalLM(Mamba2Config(vocab_size=4096, num_hidden_layers=8, **sizes)).train()
    return Workload(model, make_text_batch(model, 2, 512, use_cache=False), ("Mamba2Block",))


def _build_dit() -> Workload:
    from diffusers import DiTTransformer2DModel

    model = DiTTransformer2DModel(num_attention_heads=6, attention_head_dim=64, num_layers=12).train()  # DiT-S/2
    timestep, labels, noise = torch.randint(1000, (8,)), torch.randint(1000, (8,)), torch.randn(4, 32, 32)
    batch = {"hidden_states": torch.randn(8, 4, 32, 32), "timestep": timestep, "class_labels": labels}
    return Workload(model, batch, ("BasicTransformerBlock",), lambda out: (out.sample - noise).square().mean())


def _build_graph_network() -> Workload:
    return Workload(GraphNetwork(width=128, depth=15), create_random_graph(2500), ("Interaction",), divisible=False)


CPU: dict[str, Callable[[], Workload]] = {
    "smollm2-4x512": partial(_build_smollm2, 512),
    "smollm2-4x2048": partial(_build_smollm2, 2048),
    "gpt2": _build_gpt2,
    "bert": _build_bert,
    "vit": partial(_build_vit, 6),
    "vit-32": partial(_build_vit, 32),
    "resnet50": _build_resnet,
    "t5": _build_t5,
    "whisper": partial(_build_whisper, 4),
    "whisper-16": partial(_build_whisper, 16),
    "unet": _build_unet,
    "moe": _build_moe,
    "mamba2": _build_mamba2,
    "dit": _build_dit,
    "gnn": _build_graph_network,
}
CAUSAL = ("smollm2", "gpt2")  # name prefixes of the causal language models


def load(name: str) -> Workload:
    torch.manual_seed(0)
    return CPU[name]()
