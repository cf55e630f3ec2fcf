"""cuDNN's hidden state: the RNN dropout state, batch norm's reserve space and per-thread convolution plans."""

import contextlib
import threading

import pytest
import torch
from cuda_comparison import SCALE, Block, assert_matches_plain, in_each_mode, make_batch, requires_cuda
from helpers import MIB, allocated
from torch import nn

from lowtide.trace.threads import is_thread_independent


class Recurrent(nn.Module):
    def __init__(self, outer_dropout):
        super().__init__()
        self.first, self.last = Block(nn.Dropout(outer_dropout), 128), Block(nn.Dropout(outer_dropout), 128)
        self.lstm = nn.LSTM(128, 128, 2, dropout=0.3)

    def forward(self, x):
        return self.last(self.lstm(self.first(x))[0])


def make_convolutions(device, channel_count, kernel_size):
    def make_layers():
        convolution = nn.Conv2d(channel_count, channel_count, kernel_size, padding="same")
        return nn.Sequential(convolution, nn.BatchNorm2d(channel_count), nn.Tanh())

    return nn.Sequential(*(make_layers() for _ in range(3))).to(device)


@in_each_mode
def test_lstm_dropout_state_created_in_the_forward_is_not_replayed(accelerator, mode):
    assert_matches_plain(Recurrent(0.0).to(accelerator), make_batch(accelerator, 4, 8 * SCALE, 128), mode)


@in_each_mode
def test_replayed_dropout_does_not_reseed_the_lstm_dropout_state(accelerator, mode):
    """Setting the default CUDA generator's state makes cuDNN reseed, which would change the later steps."""
    assert_matches_plain(Recurrent(0.2).to(accelerator), make_batch(accelerator, 4, 8 * SCALE, 128), mode)


@requires_cuda
@in_each_mode
def test_channels_last_batch_norm_with_reserve_space(accelerator, mode):
    model = make_convolutions(accelerator, 32, 3).to(memory_format=torch.channels_last)
    batch = make_batch(accelerator, 32, 32, 32, 32).contiguous(memory_format=torch.channels_last)
    assert_matches_plain(model, batch, mode, lambda: torch.autocast("cuda", torch.float16), repeatable=False)


@requires_cuda
@in_each_mode
def test_convolution_plan_cached_by_an_earlier_benchmark(accelerator, mode):
    """The key of the plan cache omits `benchmark`."""
    model, batch = make_convolutions(accelerator, 48, 5), make_batch(accelerator, 16, 48, 30, 30)
    with torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=False), torch.no_grad():
        model(batch)
    with torch.backends.cudnn.flags(enabled=True, benchmark=False, allow_tf32=False):
        assert_matches_plain(model, batch, mode, repeatable=False)


@contextlib.contextmanager
def limit_reserved_memory(device, extra_bytes):
    allocated(device)  # collects garbage
    torch.cuda.empty_cache()
    limit = torch.cuda.memory_reserved() + extra_bytes
    torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.mem_get_info()[1])
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@requires_cuda
@in_each_mode
def test_convolution_plan_cached_for_lack_of_workspace(accelerator, mode):
    model, batch = make_convolutions(accelerator, 64, 3), make_batch(accelerator, 24, 64, 60, 60)
    with limit_reserved_memory(accelerator, batch.nbytes + 6 * MIB), torch.no_grad():
        model[0][0](batch)
    assert_matches_plain(model, batch, mode, repeatable=False)


@pytest.mark.parametrize("offset", [0, 1])
def test_kernel_that_depends_on_its_thread_is_detected_once(accelerator, offset):
    threads = []

    def add_offset_on_other_threads(x):
        threads.append(threading.current_thread())
        return x + (0 if threads[-1] is threads[0] else offset)

    batch = make_batch(accelerator, 8, 8)
    assert [is_thread_independent(add_offset_on_other_threads, [batch]) for _ in range(2)] == [not offset] * 2
    assert len(threads) == len(set(threads)) == 2
