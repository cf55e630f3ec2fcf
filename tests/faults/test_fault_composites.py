"""Composite operators and derivative formulas that take another path under a dispatch mode."""

import pytest
import torch
import torch.nn.functional as F
from scenario_runner import ROWS, WIDTH, Block, create_block_around, exact
from torch.utils._python_dispatch import TorchDispatchMode

import lowtide
from lowtide.memory.tracker import STORAGE_TRACKER


def compute_smoothed_loss(h):
    target, weight = torch.randint(8, (ROWS,)).to(h.device), torch.rand(WIDTH).to(h.device)
    return F.cross_entropy(h, target, weight, ignore_index=3, label_smoothing=0.1)


def compute_ctc_loss(h):
    lengths = torch.full((4,), ROWS // 4), torch.full((4,), 9)
    return F.ctc_loss(h.view(-1, 4, WIDTH).log_softmax(2), torch.randint(1, WIDTH, (4, 9)), *lengths)


def differentiate(function, create_graph):
    return lambda h: torch.autograd.grad(function(h).sum(), h, retain_graph=True, create_graph=create_graph)[0]


COMPOSITES = {
    "cross_entropy": compute_smoothed_loss,
    "ctc_loss": compute_ctc_loss,
    "matmul": lambda h: (h.view(ROWS, 1, WIDTH) @ torch.randn(1, WIDTH, WIDTH)).view_as(h),
    "linear": lambda h: F.linear(h.T.expand(2, -1, -1).mT, torch.eye(WIDTH), h[0].double() / 3).sum(0).float(),
    "matrix_norm": lambda h: torch.linalg.matrix_norm(h.detach(), 2),
    "eigvalsh": lambda h: torch.linalg.eigvalsh((h.T @ h).detach()),
    "eigvals": lambda h: torch.linalg.eigvals((h.T @ h).detach()).real,
    "prod_backward": differentiate(lambda h: (h / 10 + 1).prod(1), False),
    "cumprod_backward": differentiate(lambda h: (h[:, :8] / 10 + 1).cumprod(1), False),
    "prod_double_backward": differentiate(lambda h: (h / 10 + 1).prod(1), True),
}


@exact(cases=COMPOSITES, cpu_only=True, entry_points=["wrapper", "fit"])
def test_composite_has_plain_bits(runner, function):
    runner.train(create_block_around(lambda h: h * function(h)))


@exact(entry_points=["wrapper", "fit"])
def test_mode_dependent_node_on_the_autograd_thread(runner):
    runner.train(create_block_around(lambda h: h * COMPOSITES["prod_double_backward"](h) * compute_smoothed_loss(h)))


@exact(cases=COMPOSITES, cpu_only=True, entry_points=["wrapper"])
def test_composite_under_the_users_own_mode(runner, function):
    class Passthrough(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            return func(*args, **kwargs or {})

    runner.train(create_block_around(lambda h: h * function(h)), during=Passthrough)


@exact(cases={"inference": torch.inference_mode, "autocast": lambda: torch.autocast("cpu")}, cpu_only=True)
def test_broadcast_matmul_in_a_context(runner, context):
    def body(block, x):
        with context():
            factor = x.detach()[:8].view(8, 1, WIDTH) @ torch.randn(1, WIDTH, WIDTH)
        return block.a(x).sin() * factor.sum(0).clone()

    runner.train(Block(body))


def test_result_of_an_unrecorded_node_is_counted():
    def check_gradient(h):
        assert STORAGE_TRACKER.tracks(differentiate(lambda h: h.prod(1), True)(h).untyped_storage())
        return h

    lowtide.checkpoint(check_gradient, torch.randn(ROWS, WIDTH, requires_grad=True))


def test_recording_continues_after_an_error_in_an_unrecorded_node():
    def recover(h):
        product = (modified := h * 2).prod(1)
        modified.add_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            torch.autograd.grad(product.sum(), h)
        return h.sin().sin()

    x = torch.randn(ROWS, WIDTH, requires_grad=True)
    lowtide.checkpoint(recover, x).sum().backward()
    assert torch.equal(x.grad, x.sin().cos() * x.cos())


def test_no_kernel_stays_registered():
    before = torch._C._dispatch_dump("aten::matmul")
    lowtide.checkpoint(lambda x: (x @ x).sin(), torch.randn(8, 8, requires_grad=True)).sum().backward()
    assert torch._C._dispatch_dump("aten::matmul") == before
