"""Tiling: equal within rounding, only where the budget needs it, and lazy tensors that act like real ones."""

import copy
import gc
import io

import pytest
import torch
import torch.nn.functional as F
from helpers import MIB, Transformer, allocated, assert_identical, measure_allocator_peak, observe, tokens
from torch import nn

import lowtide
from lowtide.attach import get_attachment

VOCABULARY, WIDTH = 2048, 32


class Head(nn.Module):
    """`postprocess(logits, ids)` runs inside the forward."""

    def __init__(self, postprocess=None, tied=False, bias=True):
        super().__init__()
        self.embed, self.body = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.head, self.postprocess = nn.Linear(WIDTH, VOCABULARY, bias), postprocess
        if tied:
            self.head.weight = self.embed.weight

    def forward(self, ids):
        logits = self.head(self.body(self.embed(ids)).tanh())
        return self.postprocess(logits, ids) if self.postprocess else logits


def make_batch(device="cpu", rows=4, length=65):
    return torch.randint(VOCABULARY, (rows, length), generator=torch.Generator().manual_seed(1)).to(device)


def mask_targets(ids):
    return ids.masked_fill(ids % 3 == 0, -100)


def compute_loss(logits, ids, **options):
    return F.cross_entropy(logits.view(-1, VOCABULARY), mask_targets(ids).view(-1), **options)


def make_class_weights(logits):
    return torch.linspace(0.5, 2, VOCABULARY, dtype=logits.dtype, device=logits.device)


def scaled_in_place(logits, ids):
    return compute_loss(logits.div_(0.7), ids)


def get_notes(model):
    return get_attachment(model).last_result.profile.tiling.notes


def is_tiled(model):
    return get_attachment(model).last_result.profile.tiling.tiles


def compute_results(model, step):
    model.zero_grad()
    torch.manual_seed(0)
    result = step(model)
    return [result.detach().cpu(), *(p.grad.cpu() for p in model.parameters() if p.grad is not None)]


def assert_close_to_plain(model, step, budget="min", steps=3):
    """In float64, where any error far exceeds the rounding. Returns the fitted copy."""
    fitted, expected = lowtide.fit(copy.deepcopy(model.double()), budget), compute_results(model, step)
    for _ in range(steps):
        torch.testing.assert_close(compute_results(fitted, step), expected, rtol=1e-9, atol=1e-11)
    return fitted


def backward(loss):
    loss.sum().backward()
    return loss


LOSSES = {
    "mean": compute_loss,
    "sum over items": lambda z, ids: compute_loss(z, ids, reduction="sum") / 17,
    "none": lambda z, ids: compute_loss(z, ids, reduction="none") * ids.view(-1),
    "smoothing": lambda z, ids: compute_loss(z, ids, label_smoothing=0.1),
    "weights": lambda z, ids: compute_loss(z, ids, weight=make_class_weights(z)),
    "weights and smoothing": lambda z, ids: compute_loss(z, ids, weight=make_class_weights(z), label_smoothing=0.2),
    "another ignore_index": lambda z, ids: F.cross_entropy(z.flatten(0, 1), ids.flatten() % 5, ignore_index=2),
    "module": lambda z, ids: nn.CrossEntropyLoss()(z.reshape(-1, z.size(-1)), ids.flatten()),
    "shift": lambda z, ids: compute_loss(z[..., :-1, :].contiguous(), ids[:, 1:]),
    "transposed": lambda z, ids: F.cross_entropy(z[:, :-1].transpose(1, 2), mask_targets(ids)[:, 1:]),
    "time first": lambda z, ids: F.cross_entropy(z.permute(1, 2, 0), ids.T, reduction="none"),
    "soft cap": lambda z, ids: compute_loss(torch.tanh(z / 3) * 3, ids),
    "in place": scaled_in_place,
    "padded vocabulary": lambda z, ids: F.cross_entropy(z[..., :2000].flatten(0, 1), ids.flatten() % 2000),
    "mask": lambda z, ids: F.cross_entropy(z[ids % 4 > 0], ids[ids % 4 > 0]),
    "repeated rows": lambda z, ids: F.cross_entropy(z[ids % 4, ids % 65].flatten(0, 1), ids.flatten()),
    "nll": lambda z, ids: F.nll_loss(F.log_softmax(z, -1).flatten(0, 1), mask_targets(ids).flatten()),
    "gather": lambda z, ids: z[:, :-1].log_softmax(-1).gather(2, ids[:, 1:, None]).squeeze(2),
    "logsumexp": lambda z, ids: torch.gather(z, -1, ids[..., None])[..., 0] - z.logsumexp(-1),
    "row by row": lambda z, ids: torch.stack([F.log_softmax(a, dim=-1).gather(-1, b[:, None]) for a, b in zip(z, ids)]),
    "entropy": lambda z, ids: (z.softmax(-1) * (z - z.logsumexp(-1, keepdim=True))).sum(-1),
    "temperature by sequence": lambda z, ids: compute_loss(z / (1 + ids[:, :1, None] % 3), ids),
    "z-loss and accuracy": lambda z, ids: (
        compute_loss(z, ids) + z.logsumexp(-1).square().mean() + z.max(-1).indices.sum()
    ),
    "indexed": lambda z, ids: z.log_softmax(-1).flatten(0, 1)[torch.arange(ids.numel()), ids.flatten() - 5],
    "transposed and scaled": lambda z, ids: F.cross_entropy(z.transpose(1, 2) / 2, ids),
    "metrics first": lambda z, ids: z.argmax(-1).sum() + z.isnan().any() + z.detach().mean() + compute_loss(z, ids),
    "smoothed by hand": lambda z, ids: compute_loss(z, ids) - 0.1 * z.log_softmax(-1).mean(),
    "like the logits": lambda z, ids: z.new_ones(()) * compute_loss(z, ids, weight=torch.rand(VOCABULARY).to(z)),
    "dropout": lambda z, ids: compute_loss(F.dropout(z, 0.5), ids) * torch.rand(()),
    "detached target": lambda z, ids: (z.detach().softmax(-1).square() * z.log_softmax(-1)).sum(-1),
}


@pytest.mark.parametrize("inside", [True, False], ids=["in the forward", "in the loop"])
@pytest.mark.parametrize("name", LOSSES)
def test_losses_are_tiled(name, inside):
    loss, ids = LOSSES[name], make_batch()
    model = Head(loss if inside else None, tied=name in ("mean", "gather"))
    fitted = assert_close_to_plain(model, lambda m: backward(m(ids) if inside else loss(m(ids), ids)), steps=2)
    assert is_tiled(fitted) and all("not tiled" not in note for note in get_notes(fitted))


def aliased_write(logits, ids):
    shifted = logits[:, 1:]
    logits.mul_(2)
    return compute_loss(shifted.contiguous(), ids[:, 1:])


def write_after_use(logits, ids):
    doubled = logits * 2
    logits[..., 0] = -5
    return compute_loss(doubled, ids) + compute_loss(logits, ids)


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        assert type(x) is torch.Tensor
        ctx.save_for_backward(x)
        return torch.from_numpy(x.detach().numpy() ** 2)

    @staticmethod
    def backward(ctx, gradient):
        return 2 * ctx.saved_tensors[0] * gradient


NOT_ROW_WISE = {
    "softmax": lambda z, ids: compute_loss(z.softmax(1), ids),
    "mean": lambda z, ids: compute_loss(z - z.mean(0), ids),
    "batch_norm": lambda z, ids: compute_loss(F.batch_norm(z.flatten(0, 1), None, None, training=True), ids),
    "dropout1d": lambda z, ids: compute_loss(F.dropout1d(z, 0.5), ids),
    "layer_norm": lambda z, ids: compute_loss(F.layer_norm(z, z.shape[1:]), ids),
    "getitem": lambda z, ids: compute_loss(torch.stack([z, z * 2], 0)[1], ids),
    "cumsum": lambda z, ids: compute_loss(z.cumsum(1), ids),
    "view": lambda z, ids: z.view(4, -1, 64).log_softmax(-1)[..., 0],
    "gather": lambda z, ids: z.gather(2, ids[:, :1, None]),
    "cross_entropy": lambda z, ids: F.cross_entropy(z, ids[:, :1].expand(-1, VOCABULARY) % 65),
    "mul": aliased_write,
    "clamp": lambda z, ids: compute_loss(z, ids) if z.data.clamp_(max=0.1).dim() else None,
    "detach": lambda z, ids: compute_loss(z, ids) if compute_loss((z * 2).detach_(), ids).grad_fn is None else None,
    "setitem": write_after_use,
    "a custom autograd Function": lambda z, ids: compute_loss(Square.apply(z), ids) + compute_loss(z, ids),
    "to_dlpack": lambda z, ids: torch.from_dlpack(torch.utils.dlpack.to_dlpack(z.detach())).sum() + z.sum(),
}


@pytest.mark.parametrize("inside", [True, False], ids=["in the forward", "in the loop"])
@pytest.mark.parametrize("cause", NOT_ROW_WISE)
def test_anything_else_runs_the_plain_program_and_is_named(cause, inside):
    loss, ids = NOT_ROW_WISE[cause], make_batch()
    model = Head(loss if inside else None)
    fitted = lowtide.fit(copy.deepcopy(model), "min")

    def step(model):
        model.zero_grad()
        return backward(model(ids) if inside else loss(model(ids), ids))

    assert_identical(observe(fitted, step), observe(model, step))
    assert not is_tiled(fitted)
    assert get_notes(fitted)[0].startswith(f"head: not tiled, as {cause} needed")


class Mixer(nn.Module):
    """A norm in float32 and a wide layer, as transformers have them."""

    def __init__(self, kind):
        super().__init__()
        self.kind, self.scale = kind, nn.Parameter(torch.rand(WIDTH))
        self.gate, self.up, self.down = nn.Linear(WIDTH, 256), nn.Linear(WIDTH, 256), nn.Linear(256, WIDTH)
        self.fused, self.norm = nn.Linear(WIDTH, 512), nn.LayerNorm(256)

    def forward(self, x):
        h = x.to(torch.promote_types(x.dtype, torch.float32))
        h = self.scale * (h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)
        match self.kind:
            case "gated":
                wide = F.silu(self.gate(h)) * self.up(h)
            case "fused":
                gate, up = self.fused(h).chunk(2, -1)
                wide = F.gelu(gate) * up
            case "addmm":
                wide = torch.addmm(self.up.bias, h.flatten(0, 1), self.up.weight.T).view(*h.shape[:2], -1)
                wide = 0.5 * wide * (1 + torch.tanh(wide + 0.04 * wide**3))
            case "inner norm":
                wide = self.norm(F.dropout(F.relu(h @ self.up.weight.t(), inplace=True), 0.0))
            case "input overwritten":
                wide = F.linear(h, self.up.weight.detach())
                h += 1
                wide = wide.relu() + self.gate(h)
        return x + self.down(wide)


@pytest.mark.parametrize("kind", ["gated", "fused", "addmm", "inner norm", "input overwritten"])
def test_wide_layers_are_tiled(kind, device):
    model, x = (
        nn.Sequential(*(Mixer(kind) for _ in range(3))).to(device),
        torch.randn(4, 257, WIDTH).double().to(device),
    )
    fitted = assert_close_to_plain(model, lambda m: backward(m(x).square().mean()))
    assert is_tiled(fitted) and all("not tiled" not in note for note in get_notes(fitted))


def compute_errors(model, step, reference):
    return [
        float((actual.double() - expected).norm() / expected.norm())
        for actual, expected in zip(compute_results(model, step), reference)
    ]


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "autocast"])
@pytest.mark.parametrize("kind", ["head", "layers"])
def test_the_error_is_no_larger_than_without_tiling(kind, precision):
    dtype = torch.bfloat16 if precision == "bfloat16" else torch.float32
    model = (Head() if kind == "head" else nn.Sequential(Mixer("gated"), Mixer("addmm"))).to(dtype)
    ids, x = make_batch(rows=16, length=256), torch.randn(16, 256, WIDTH).to(dtype)

    def step(model):
        exact = next(model.parameters()).dtype == torch.float64
        with torch.autocast("cpu", enabled=precision == "autocast" and not exact):
            out = model(ids if kind == "head" else x.double() if exact else x)
        out = out if exact else out.float()
        return backward(compute_loss(out, ids, reduction="none") if kind == "head" else out.square().mean(-1))

    reference, fitted = compute_results(copy.deepcopy(model).double(), step), lowtide.fit(copy.deepcopy(model), "min")
    for with_tiles, without in zip(
        compute_errors(fitted, step, reference), compute_errors(model, step, reference), strict=True
    ):
        assert with_tiles <= 1.1 * without
    assert is_tiled(fitted)


@pytest.mark.parametrize("inside", [True, False], ids=["in the forward", "in the loop"])
@pytest.mark.parametrize("tied", [True, False])
def test_it_is_used_only_when_the_budget_needs_it(accelerator, inside, tied):
    model, ids = Head(compute_loss if inside else None, tied).to(accelerator), make_batch(accelerator, 8, 128)

    def step(model):
        model.zero_grad()
        return backward(model(ids) if inside else compute_loss(model(ids), ids))

    expected = observe(model, step)
    lowest_peak = measure_allocator_peak(accelerator, lambda: step(lowtide.fit(model, "min", exact=True)))
    assert not is_tiled(model)
    assert_identical(observe(lowtide.fit(model, int(lowest_peak * 1.04)), step), expected)
    for share in (0.97, 0.6, 0.2):
        lowtide.fit(model, budget := int(lowest_peak * share))
        assert measure_allocator_peak(accelerator, lambda: [step(model) for _ in range(3)]) <= budget
        assert is_tiled(model)
    with pytest.raises(lowtide.BudgetError):
        step(lowtide.fit(model, int(lowest_peak * 0.9), exact=True))


def test_held_logits_that_alone_would_not_fit_stay_uncomputed(accelerator):
    model, ids = Head(lambda z, ids: (compute_loss(z, ids), z)).to(accelerator), make_batch(accelerator, 8, 128)

    def step(model):
        model.zero_grad()
        loss, _logits = model(ids)
        return backward(loss)

    expected, budget = observe(model, step), measure_allocator_peak(accelerator, lambda: step(model)) - 4 * MIB
    lowtide.fit(model, budget)
    assert measure_allocator_peak(accelerator, lambda: assert_identical(observe(model, step), expected)) <= budget


def update_with_adamw(model):
    torch.optim.AdamW(model.parameters(), 0.1, fused=True).step()


def update_manually(model):
    for parameter in model.parameters():
        parameter.data -= 0.1


@pytest.mark.parametrize("update", [update_with_adamw, update_manually])
def test_logits_give_the_forwards_values_after_an_update(update):
    model, ids = Head(lambda z, ids: (compute_loss(z, ids), z), tied=True), make_batch()
    expected = model(ids)[1].detach()
    loss, logits = lowtide.fit(model, "min")(ids)
    loss.backward()
    update(model)
    assert is_tiled(model) and torch.equal(logits.argmax(-1), expected.argmax(-1))
    assert torch.equal(logits, expected)


def test_logits_without_a_backward_survive_the_optimizer_and_raise_after_other_writes():
    model, ids = Head(), make_batch()
    compute_loss(model(ids), ids).backward()
    expected = model(ids).detach()
    logits = lowtide.fit(model, "min")(ids)
    update_with_adamw(model)
    assert torch.equal(logits, expected)
    logits = model(ids)
    update_manually(model)
    with pytest.raises(lowtide.LowtideError, match="has changed since the forward"):
        logits.sum()


def saved_and_loaded(tensor):
    torch.save(tensor.detach(), file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def under_inference_mode(tensor):
    with torch.inference_mode():
        return tensor.softmax(-1)[:, -1].clone()


@pytest.mark.parametrize(
    "read",
    [
        lambda z: (z.shape, z.dtype, z.device, z.stride(), z.requires_grad, z.is_leaf, len(z), z.grad_fn is None),
        lambda z: z[0, -1].tolist(),
        lambda z: repr(z.detach()),
        lambda z: z.data.max(2)[1],
        lambda z: z.topk(3).indices,
        lambda z: torch.cat([z, z]),
        lambda z: torch.from_numpy(z.detach().numpy()),
        lambda z: copy.deepcopy(z.detach()),
        lambda z: z.to(torch.bfloat16).cpu(),
        lambda z: torch.zeros(65, 1).type_as(z),
        lambda z: torch.ones(VOCABULARY).add_(z[0, 0]),
        saved_and_loaded,
        under_inference_mode,
    ],
)
def test_logits_can_be_read_in_any_way(read):
    model, ids = Head(), make_batch()
    assert_identical([read(lowtide.fit(copy.deepcopy(model), "min")(ids))], [read(model(ids))])


def test_the_gradient_of_logits_can_be_requested_before_the_loss():
    model, ids = Head(), make_batch()

    def step(model):
        logits, seen = model(ids), []
        doubled = logits * 2
        logits.retain_grad()
        logits.register_hook(seen.append)
        compute_loss(doubled, ids).backward()
        return torch.stack([logits.grad, *seen])

    assert torch.equal(step(lowtide.fit(copy.deepcopy(model), "min")), step(model))


@pytest.mark.parametrize(
    "request_gradient",
    [
        lambda loss, z: z.register_hook(print),
        lambda loss, z: z.retain_grad(),
        lambda loss, z: torch.autograd.grad(loss, z, allow_unused=True),
        lambda loss, z: (loss.backward(inputs=[z]), z.grad),
    ],
)
def test_requesting_the_gradient_after_the_loss_raises(request_gradient):
    model = lowtide.fit(Head(lambda z, ids: (compute_loss(z, ids), z)), "min")
    with pytest.raises(lowtide.LowtideError, match="exact=True"):
        request_gradient(*model(make_batch()))


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_gradients_that_reach_a_lazy_tensor_from_cpp_are_right():
    ids, gradient = make_batch(), torch.randn(4, 65, VOCABULARY, dtype=torch.float64)
    scripted = torch.jit.CompilationUnit("def cube(x):\n    return x * x * x\n").cube
    assert_close_to_plain(Head(), lambda m: torch.autograd.backward(m(ids), gradient) or gradient)
    assert_close_to_plain(Head(), lambda m: backward(scripted(m(ids)).mean()))


def test_second_derivatives_and_retained_graphs():
    ids = make_batch()

    def step(model):
        loss = model(ids)
        gradients = torch.autograd.grad(loss, list(model.parameters()), create_graph=True)
        loss.backward(retain_graph=True)
        return backward(sum(gradient.square().sum() for gradient in gradients))

    assert is_tiled(assert_close_to_plain(Head(compute_loss), step))


def test_a_data_write_to_a_weight_before_backward_raises():
    model = lowtide.fit(Head(compute_loss), "min")
    loss = model(make_batch())
    model.head.bias.data += 1
    with pytest.raises(lowtide.LowtideError, match="modified"):
        loss.backward()


def test_a_frozen_encoder_keeps_its_fused_path():
    encoder = nn.TransformerEncoderLayer(WIDTH, 4, batch_first=True).eval().requires_grad_(False)
    model, x = nn.Sequential(encoder, nn.Linear(WIDTH, 1)), torch.randn(4, 33, WIDTH)
    assert torch.equal(lowtide.fit(copy.deepcopy(model))(x), model(x))


def test_verify_allows_rounding_only_where_something_was_tiled():
    model, ids = lowtide.fit(Head(compute_loss), "min"), make_batch()
    assert "equal within rounding" in repr(lowtide.verify(model, lambda: backward(model(ids))))
    scales = iter([1, 1.01, 1.01, 1])
    with pytest.raises(lowtide.LowtideError, match="differs from plain"):
        lowtide.verify(model, lambda: backward(model(ids) * next(scales)))
    assert not lowtide.verify(lowtide.fit(model, "min", exact=True), lambda: backward(model(ids))).rounded


def test_a_loss_taken_sequence_by_sequence_rounds_no_more():
    model, ids = Head().bfloat16(), make_batch(rows=32, length=64)

    def step(model):
        return backward(LOSSES["row by row"](model(ids), ids))

    reference, fitted = compute_results(copy.deepcopy(model).double(), step), lowtide.fit(copy.deepcopy(model), "min")
    assert all(
        a <= 1.1 * b for a, b in zip(compute_errors(fitted, step, reference), compute_errors(model, step, reference))
    )
    assert is_tiled(fitted)


class Codebook(Head):
    """Changes its head between using it and reading the result, and multiplies a tensor by itself."""

    def forward(self, ids):
        hidden = self.body(self.embed(ids))
        scores = self.head(hidden)
        self.head.weight.data.mul_(-1)
        return compute_loss(scores, ids) + F.linear(rows := hidden.flatten(0, 1), rows).logsumexp(-1).mean()


def test_a_weight_that_changes_inside_the_forward():
    model, ids = Codebook(), make_batch(length=128)
    fitted = lowtide.fit(copy.deepcopy(model), "min")
    assert_identical(*(observe(each, lambda m: backward(m(ids))) for each in (fitted, model)))


def test_a_head_that_is_unfrozen_after_the_forward_gets_no_gradient():
    model, ids = lowtide.fit(Head(), "min"), make_batch()
    model.head.requires_grad_(False)
    logits = model(ids)
    model.head.requires_grad_(True)
    compute_loss(logits, ids).backward()
    assert is_tiled(model) and model.head.weight.grad is None and model.body.weight.grad is not None


@pytest.mark.parametrize("losses", ["last", "between"])
def test_two_forwards_share_the_budget(accelerator, losses):
    model, ids = Head(tied=True).to(accelerator), make_batch(accelerator, 4, 128)

    def step(model):
        model.zero_grad()
        logits = (model(half) for half in (ids, ids.flip(0)))
        return backward(sum(compute_loss(each, ids) for each in (list(logits) if losses == "last" else logits)))

    expected, plain = observe(model, step), measure_allocator_peak(accelerator, lambda: step(model))
    assert_identical(observe(lowtide.fit(model, plain * 3 // 2), step), expected)
    for share in (0.85, 0.5):
        lowtide.fit(model, budget := int(plain * share))
        assert measure_allocator_peak(accelerator, lambda: [step(model).item() for _ in range(3)]) <= budget


def test_rows_kept_for_logging_do_not_hold_a_copy_of_the_head(accelerator):
    model, ids, kept, allocated_bytes = lowtide.fit(Head().to(accelerator), "min"), make_batch(accelerator), [], []
    for _ in range(3):
        logits = model(ids)
        compute_loss(logits, ids).backward()
        kept.append(logits[:, -1].detach().clone())
        del logits
        torch.optim.SGD(model.parameters(), 0.1).step()
        allocated_bytes.append(allocated(accelerator))
    assert allocated_bytes[2] - allocated_bytes[1] == kept[0].nbytes and not torch.equal(kept[0], kept[2])


@pytest.mark.filterwarnings("error:lowtide")
@pytest.mark.parametrize(("deep", "share"), [(False, 0.12), (False, 0.76), (True, 0.16), (True, 0.6), (True, 0.62)])
def test_a_loss_before_a_second_forward_fits_or_raises_once(accelerator, deep, share):
    model = (Transformer(2, WIDTH, VOCABULARY) if deep else Head(tied=True)).to(accelerator)
    ids = make_batch(accelerator, 4, 128)

    def step():
        model.zero_grad()
        backward(compute_loss(model(ids), ids) + compute_loss(model(ids.flip(0)), ids))

    def first_step():
        try:
            step()
        except lowtide.BudgetError as error:
            assert "second forward" in str(error)

    budget = int(measure_allocator_peak(accelerator, step) * share)
    lowtide.fit(model, budget, offload=None)
    assert max(measure_allocator_peak(accelerator, each) for each in (first_step, step, step)) <= budget


class Reusing(nn.Module):
    """Its head has three uses, of which the first or the last is wide enough to be deferred."""

    def __init__(self, wide_first, transposed):
        super().__init__()
        self.embed, self.head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY)
        self.wide_first, self.transposed = wide_first, transposed

    def forward(self, ids):
        def project(rows):
            return rows @ self.head.weight.T if self.transposed else self.head(rows)

        hidden = self.embed(ids)
        logits = project(hidden) if self.wide_first else None
        auxiliary_loss = project(hidden[:, :3]).float().sin().mean() + project(hidden[:, 3:6]).float().cos().mean()
        return project(hidden) if logits is None else logits, auxiliary_loss


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("wide_first", [False, True])
@pytest.mark.parametrize("loss_under_autocast", [False, True])
def test_a_deferred_call_shares_autocasts_copy_of_its_weight(device, transposed, wide_first, loss_under_autocast):
    model, ids = Reusing(wide_first, transposed).to(device), make_batch(device)
    fitted = lowtide.fit(copy.deepcopy(model), "min")

    def step(model):
        model.zero_grad()
        with torch.autocast(device.type, torch.bfloat16):
            logits, auxiliary_loss = model(ids)
            whole = logits.cumsum(1) if loss_under_autocast else None
        return backward(compute_loss((logits.cumsum(1) if whole is None else whole).float(), ids) + auxiliary_loss)

    expected = observe(model, step, 1)
    assert_identical(observe(fitted, step, 1), expected)
    assert get_attachment(fitted).last_result.profile.tiling.deferred and not is_tiled(fitted)
    assert_identical(observe(fitted, step, 1), expected)  # defers nothing, since the first step tiled nothing


def test_a_first_step_accepts_every_budget_above_the_lowest_peak(accelerator):
    ids, model = tokens(accelerator), Transformer(3)

    def measure_peak(budget):
        gc.collect()
        fitted = lowtide.fit(copy.deepcopy(model).to(accelerator), budget)
        return measure_allocator_peak(
            accelerator, lambda: [fitted(ids, ids).backward() or fitted.zero_grad() for _ in range(2)]
        )

    lowest_peak = measure_peak("min")
    for factor in (1.05, 1.15, 1.4, 2):
        assert measure_peak(int(lowest_peak * factor)) <= lowest_peak * factor


def test_layers_are_not_tiled_where_plain_training_just_fits(accelerator):
    model = nn.Sequential(*(nn.Sequential(nn.Linear(256, 1024), nn.GELU(), nn.Linear(1024, 256)) for _ in range(4)))
    model, x = model.to(accelerator), torch.randn(128, 256).to(accelerator)
    plain_peak = measure_allocator_peak(accelerator, lambda: backward(model(x)))
    model.zero_grad()
    backward(lowtide.fit(model, int(plain_peak * 1.1))(x))
    assert not is_tiled(model)
