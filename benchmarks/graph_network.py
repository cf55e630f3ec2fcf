"""Message passing on edges and nodes, as in MeshGraphNets (arXiv:2010.03409)."""

from __future__ import annotations

import torch
from torch import nn


def _build_mlp(inputs: int, width: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, width), nn.SiLU(), nn.Linear(width, width), nn.LayerNorm(width))


class Interaction(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.message, self.update = _build_mlp(3 * width, width), _build_mlp(2 * width, width)

    def forward(self, nodes: torch.Tensor, edges: torch.Tensor, edge_index: torch.Tensor) -> tuple[torch.Tensor, ...]:
        senders, receivers = edge_index
        messages = self.message(torch.cat([edges, nodes.index_select(0, senders), nodes.index_select(0, receivers)], 1))
        received = torch.zeros_like(nodes).index_add_(0, receivers, messages)
        return nodes + self.update(torch.cat([nodes, received], 1)), edges + messages


class GraphNetwork(nn.Module):
    """Predicts a displacement for each node, and returns the loss."""

    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        self.encode_nodes, self.encode_edges, self.decode = (
            _build_mlp(3, width),
            _build_mlp(3, width),
            nn.Linear(width, 3),
        )
        self.layers = nn.ModuleList(Interaction(width) for _ in range(depth))

    def forward(self, positions: torch.Tensor, edge_index: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        nodes, edges = (
            self.encode_nodes(positions),
            self.encode_edges(positions[edge_index[0]] - positions[edge_index[1]]),
        )
        for layer in self.layers:
            nodes, edges = layer(nodes, edges, edge_index)
        return nn.functional.mse_loss(self.decode(nodes), target)


def create_random_graph(nodes: int, degree: int = 6) -> dict[str, torch.Tensor]:
    edge_index = torch.randint(nodes, (2, degree * nodes))
    return {"positions": torch.randn(nodes, 3), "edge_index": edge_index, "target": torch.randn(nodes, 3)}
