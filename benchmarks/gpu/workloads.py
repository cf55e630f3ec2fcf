"""The models and batches of the GPU suite. They are built from configs, so they need no download."""

from __future__ import annotations

import dataclasses

import torch
import transformers

from lowtide.bench.workload import Workload

from ..workloads import make_image_batch, make_text_batch
from .jobs import WorkloadSpec, parse_workload

_LLAMA_FIELDS = (
    *("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads"),
    *("vocab_size", "tie_word_embeddings"),
)
_LLAMA_SIZES = {
    "135m": (576, 1536, 30, 9, 3, 49152, True),  # SmolLM2-135M
    "1b": (2048, 8192, 16, 32, 8, 128256, True),  # Llama-3.2-1B
    "8b": (4096, 14336, 32, 32, 8, 128256, False),  # Llama-3-8B
}
_LARGE_ENCODER = {"hidden_size": 1024, "num_hidden_layers": 24, "num_attention_heads": 16, "intermediate_size": 4096}


def _build_language_model(spec: WorkloadSpec) -> Workload:
    if spec.model == "moe":
        config = transformers.Qwen3MoeConfig(num_hidden_layers=8, num_experts=64, head_dim=128)
    else:
        config = transformers.LlamaConfig(**dict(zip(_LLAMA_FIELDS, _LLAMA_SIZES[spec.model])))
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    batch = make_text_batch(model, spec.batch_size, spec.length, use_cache=False)
    return Workload(model, batch, ("LlamaDecoderLayer", "Qwen3MoeDecoderLayer"))


def _build_bert(spec: WorkloadSpec) -> Workload:
    config = transformers.BertConfig(max_position_embeddings=max(spec.length, 512), **_LARGE_ENCODER)
    model = transformers.AutoModelForSequenceClassification.from_config(config)
    batch = make_text_batch(model, spec.batch_size, spec.length, labels=torch.randint(2, (spec.batch_size,)))
    return Workload(model, batch, ("BertLayer",), autocast="bfloat16")


def _build_vit(spec: WorkloadSpec) -> Workload:
    config = transformers.ViTConfig(**_LARGE_ENCODER)
    model = transformers.AutoModelForImageClassification.from_config(config, dtype=torch.bfloat16)
    return Workload(model, make_image_batch(model, spec.batch_size), ("ViTLayer",))


def _build_resnet(spec: WorkloadSpec) -> Workload:
    model = transformers.AutoModelForImageClassification.from_config(transformers.ResNetConfig())
    return Workload(model, make_image_batch(model, spec.batch_size), ("ResNetBottleNeckLayer",), autocast="bfloat16")


def _build_unet(spec: WorkloadSpec) -> Workload:
    from diffusers import UNet2DConditionModel

    batch = {
        "sample": torch.randn(spec.batch_size, 4, 64, 64),
        "timestep": torch.randint(1000, (spec.batch_size,)),
        "encoder_hidden_states": torch.randn(spec.batch_size, 77, 768),
    }
    model = UNet2DConditionModel(cross_attention_dim=768)  # Stable Diffusion 1.5
    blocks = ("ResnetBlock2D", "BasicTransformerBlock")
    return Workload(model, batch, blocks, lambda output: output.sample.float().square().mean(), autocast="bfloat16")


def build_workload(name: str, device: str = "cuda") -> Workload:
    spec = parse_workload(name)
    builders = {"bert": _build_bert, "vit": _build_vit, "resnet": _build_resnet, "unet": _build_unet}
    transformers.logging.set_verbosity_error()
    torch.manual_seed(0)
    with torch.device(device):
        workload = builders.get(spec.model, _build_language_model)(spec)
        if spec.lora:
            import peft

            config = peft.LoraConfig(r=16, target_modules="all-linear")
            workload.model = peft.get_peft_model(workload.model, config, autocast_adapter_dtype=False)
    workload.model.train()
    return workload


def shorten_sequences(workload: Workload, token_count: int) -> Workload:
    """The same model, with `token_count` fewer tokens in each sequence of the batch."""
    sequences = {name: value for name, value in workload.batch.items() if torch.is_tensor(value) and value.dim() == 2}
    shortened = {name: value[:, :-token_count].contiguous() for name, value in sequences.items()}
    return dataclasses.replace(workload, batch=workload.batch | shortened)
