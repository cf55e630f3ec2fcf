"""Triton versions of the functions in `softmax`, for contiguous 16-bit logits. They need no float32 copy."""

import torch
import triton
import triton.language as tl

_BLOCK_SIZE = 8192


@triton.jit
def _row_losses_kernel(
    logits_pointer,
    losses_pointer,
    logsumexp_pointer,
    CLASS_COUNT: tl.constexpr,
    OVERWRITE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    logits_pointer += row * CLASS_COUNT
    maximum = tl.full((), -3.4e38, tl.float32)  # finite, so that a block of -inf gives no NaN
    total = tl.zeros((), tl.float32)
    for start in tl.range(0, CLASS_COUNT, BLOCK_SIZE):
        columns = start + tl.arange(0, BLOCK_SIZE)
        logits = tl.load(logits_pointer + columns, columns < CLASS_COUNT, float("-inf")).to(tl.float32)
        new_maximum = tl.maximum(maximum, tl.max(logits))
        total = total * tl.exp(maximum - new_maximum) + tl.sum(tl.exp(logits - new_maximum))
        maximum = new_maximum
    log_total = tl.log(total)
    negated_target = tl.load(losses_pointer + row)
    tl.debug_barrier()  # every thread has read the element that one of them overwrites
    tl.store(losses_pointer + row, (negated_target + maximum) + log_total)
    tl.store(logsumexp_pointer + row, maximum + log_total)
    if OVERWRITE:
        for start in tl.range(0, CLASS_COUNT, BLOCK_SIZE):
            columns = start + tl.arange(0, BLOCK_SIZE)
            logits = tl.load(logits_pointer + columns, columns < CLASS_COUNT).to(tl.float32)
            tl.store(logits_pointer + columns, tl.exp((logits - maximum) - log_total), columns < CLASS_COUNT)


@triton.jit
def _scale_softmax_kernel(logits_pointer, logsumexp_pointer, scales_pointer, column_count, BLOCK_SIZE: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    logits_pointer += row * column_count
    logits = tl.load(logits_pointer + columns, columns < column_count).to(tl.float32)
    softmax = tl.exp(logits - tl.load(logsumexp_pointer + row))
    tl.store(logits_pointer + columns, softmax * tl.load(scales_pointer + row), columns < column_count)


def compute_row_losses(
    logits: torch.Tensor,
    targets: torch.Tensor,
    ignore_index: int,
    losses: torch.Tensor,
    logsumexp: torch.Tensor | None,
    overwrite: bool,
) -> None:
    # nll_loss gives the negated target logit, and checks the range of `targets` as cross_entropy does.
    losses.copy_(torch.nn.functional.nll_loss(logits, targets, reduction="none", ignore_index=ignore_index))
    logsumexp = torch.empty_like(losses) if logsumexp is None else logsumexp
    with torch.cuda.device_of(logits):
        _row_losses_kernel[(len(logits),)](
            logits, losses, logsumexp, logits.shape[1], overwrite, _BLOCK_SIZE, num_warps=16, enable_fp_fusion=False
        )
    losses.masked_fill_(targets == ignore_index, 0)


def scale_softmax(logits: torch.Tensor, logsumexp: torch.Tensor, scales: torch.Tensor) -> None:
    row_count, column_count = logits.shape
    block_size = _BLOCK_SIZE // 4
    with torch.cuda.device_of(logits):
        _scale_softmax_kernel[(row_count, triton.cdiv(column_count, block_size))](
            logits, logsumexp, scales.contiguous(), column_count, block_size, num_warps=8, enable_fp_fusion=False
        )
