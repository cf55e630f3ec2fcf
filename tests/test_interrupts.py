"""lowtide's SIGINT handler is installed only between a forward and the end of its backward."""

import signal
import sys
import threading

import pytest
from helpers import Transformer, tokens, train_step

import lowtide
from lowtide import interrupts


@pytest.fixture(autouse=True)
def default_handler():
    interrupts.deferred.release_all()  # steps that other tests abandoned
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores the signal
    yield
    signal.signal(signal.SIGINT, previous)


def is_default():
    return signal.getsignal(signal.SIGINT) is signal.default_int_handler


def make_model(device="cpu"):
    return Transformer(depth=1, width=32).to(device)


@pytest.mark.parametrize("retain_graph", [False, True])
@pytest.mark.parametrize("wrap", [lambda m: lowtide.fit(m, "min"), lowtide.checkpoint_wrapper], ids=["fit", "wrapper"])
def test_the_default_handler_is_back_after_each_backward(device, wrap, retain_graph):
    model, ids = wrap(make_model(device)), tokens(device, 2, 16)
    for _ in range(2):
        loss = model(ids, ids)
        assert not is_default()
        loss.backward(retain_graph=retain_graph)
        assert is_default()


def test_the_default_handler_is_back_after_unrecorded_steps(device):
    model = lowtide.fit(make_model(device))
    for _ in range(6):
        train_step(model, tokens(device, 2, 16))
        assert is_default()


def test_the_default_handler_is_back_after_a_step_without_a_backward():
    model, ids = lowtide.fit(make_model(), "min", exact=True), tokens("cpu", 2, 16)
    model(ids)
    assert is_default()
    with pytest.raises(IndexError) as caught:
        model(ids + 256)
    assert is_default() and caught.traceback
    loss = model(ids, ids)
    lowtide.remove(model)
    assert is_default()
    loss.backward()


def test_a_backward_on_another_thread_restores_the_handler():
    model, ids = lowtide.fit(make_model(), "min"), tokens("cpu", 2, 16)
    thread = threading.Thread(target=model(ids, ids).backward)
    thread.start()
    thread.join()
    assert is_default()


@pytest.mark.parametrize("during_step", [False, True])
def test_the_programs_own_handler_is_kept(during_step):
    model, ids = lowtide.fit(make_model(), "min"), tokens("cpu", 2, 16)
    loss = model(ids, ids) if during_step else None
    signal.signal(signal.SIGINT, print)
    (loss if during_step else model(ids, ids)).backward()
    assert signal.getsignal(signal.SIGINT) is print


def test_freeing_an_output_after_the_step_runs_no_python_callback():
    """Python would discard a KeyboardInterrupt that is raised inside one."""
    output, calls = lowtide.fit(make_model(), "min", exact=True)(tokens("cpu", 2, 16)), []
    output.sum().backward()
    output = output.detach()
    sys.setprofile(lambda frame, event, _: calls.append(frame.f_code.co_name) if event == "call" else None)
    del output
    sys.setprofile(None)
    assert calls == []
