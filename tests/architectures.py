"""Tiny models of many kinds. Each builder gives a model, its blocks' class, and `loss(model, step, device)`."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.graph_network import GraphNetwork, Interaction, create_random_graph

_TEXT = {"vocab_size": 128, "hidden_size": 64, "num_hidden_layers": 4}
_ATTENTION = {"num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 96}
_ROUTED = {"num_experts_per_tok": 2, "output_router_logits": True}


def _create_language_builder(kind, block, length=64, **options):
    def build():
        transformers = pytest.importorskip("transformers")
        config = transformers.AutoConfig.for_model(kind, **_TEXT | options)
        model = transformers.AutoModelForCausalLM.from_config(config).train()

        def loss(model, step, device):
            ids = torch.randint(128, (8, length)).to(device)
            return model(input_ids=ids, labels=ids, use_cache=False).loss

        return model, block, loss

    return build


class Recurrent(nn.LSTM):
    def forward(self, x):
        return x + F.dropout(super().forward(x)[0], 0.1)


def _build_lstm():
    def loss(model, step, device):
        return model(torch.randn(24, 64, 32).to(device)).square().mean()

    return nn.Sequential(*(Recurrent(32, 32) for _ in range(4))), "Recurrent", loss


def _create_graph_network_builder(sizes):
    def loss(model, step, device):
        return model(**{name: t.to(device) for name, t in create_random_graph(sizes[step % len(sizes)]).items()})

    return lambda: (GraphNetwork(32, 6), Interaction.__name__, loss)


class GraphConvolution(nn.Linear):
    def forward(self, x, adjacency):
        return x + F.dropout(F.gelu(torch.sparse.mm(adjacency, super().forward(x))), 0.1)


class GraphAttention(nn.Linear):
    def forward(self, x, edge_index):
        h, (senders, receivers) = super().forward(x), edge_index
        scores = F.leaky_relu((h[senders] * h[receivers]).sum(1))
        top = scores.new_zeros(len(x)).scatter_reduce(0, receivers, scores.detach(), "amax", include_self=False)
        weights = (scores - top[receivers]).exp()
        weights = weights / weights.new_zeros(len(x)).scatter_add_(0, receivers, weights)[receivers]
        messages = weights[:, None] * h[senders]
        return x + F.elu(torch.zeros_like(h).scatter_add_(0, receivers[:, None].expand_as(messages), messages))


class Stack(nn.ModuleList):
    def forward(self, x, graph):
        for layer in self:
            x = layer(x, graph)
        return x.square().mean()


def _create_graph_layer_builder(layer, layout):
    def loss(model, step, device):
        graph = edge_index = torch.randint(2000, (2, 8000))
        if layout:
            graph = torch.sparse_coo_tensor(
                edge_index, torch.rand(8000), (2000, 2000), check_invariants=True
            ).coalesce()
            graph = graph.to_sparse(layout=layout)
        return model(torch.randn(2000, 32).to(device), graph.to(device))

    return lambda: (Stack(layer(32, 32) for _ in range(8)), layer.__name__, loss)


def _build_dit():
    diffusers = pytest.importorskip("diffusers")

    def loss(model, step, device):
        x, t, y = (t.to(device) for t in (torch.randn(8, 4, 16, 16), *torch.randint(10, (2, 8))))
        return model(x, t, y).sample.square().mean()

    model = diffusers.DiTTransformer2DModel(2, 16, num_layers=4, sample_size=16, num_embeds_ada_norm=10)
    return model.train(), "BasicTransformerBlock", loss


def _build_flux():
    diffusers = pytest.importorskip("diffusers")

    def loss(model, step, device):
        sizes = (8, 96, 4), (8, 16, 32), (8, 32), (8,), (96, 3), (16, 3)
        return model(*(torch.rand(size).to(device) for size in sizes)).sample.square().mean()

    model = diffusers.FluxTransformer2DModel(1, 4, None, 2, 3, 16, 2, 32, 32, axes_dims_rope=(4, 4, 8))
    return model.train(), "TransformerBlock", loss


_MAMBA2 = {"num_heads": 8, "head_dim": 16, "state_size": 8, "n_groups": 1, "chunk_size": 16}
_JAMBA = {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 4, "use_mamba_kernels": False}
_SHARED = {"num_experts": 8, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 64}
ARCHITECTURES = {
    "mixtral": _create_language_builder("mixtral", "DecoderLayer", num_local_experts=4, **_ATTENTION, **_ROUTED),
    "mixtral, looped": _create_language_builder(
        "mixtral", "DecoderLayer", num_local_experts=4, experts_implementation="eager", **_ATTENTION, **_ROUTED
    ),
    "qwen-moe": _create_language_builder("qwen2_moe", "DecoderLayer", **_SHARED, **_ATTENTION, **_ROUTED),
    "mamba": _create_language_builder("mamba", "MambaBlock", 24, state_size=8),
    "mamba2": _create_language_builder("mamba2", "Mamba2Block", **_MAMBA2),
    "jamba": _create_language_builder("jamba", "DecoderLayer", 12, **_JAMBA, **_ATTENTION, **_ROUTED),
    "rwkv": _create_language_builder("rwkv", "RwkvBlock", 6),
    "lstm": _build_lstm,
    "messages, changing": _create_graph_network_builder([300, 500, 200, 480, 520]),
    "graph attention": _create_graph_layer_builder(GraphAttention, None),
    "sparse coo": _create_graph_layer_builder(GraphConvolution, torch.sparse_coo),
    "sparse csr": _create_graph_layer_builder(GraphConvolution, torch.sparse_csr),
    "dit": _build_dit,
    "flux": _build_flux,
}
