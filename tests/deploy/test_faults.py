"""Backends that return the wrong thing, forks, and full disks."""

import errno
import multiprocessing
import threading
from collections import deque

import pytest
import torch
from torch.testing import assert_close

import toolkit as tk
from toolkit import inference
from toolkit.backends import Backend, Compiled
from toolkit.deploy import locks

X = torch.linspace(-2, 2, 12).reshape(3, 4)


class Altering(Backend):
    name = "altering"

    def __init__(self, alter=lambda result: result, on_compile=lambda: None):
        self.alter, self.on_compile = alter, on_compile

    def compile(self, program):
        self.on_compile()
        return Compiled(lambda x: self.alter(program.module(x)))


@pytest.mark.parametrize(
    ("model", "alter", "words"),
    [
        (torch.fft.fft, torch.view_as_real, "float32 of shape 3x4x2, not complex64 of shape 3x4"),
        (torch.tanh, torch.Tensor.double, "result is float64"),
        (torch.tanh, torch.t, "shape 4x3, not float32 of shape 3x4"),
        (torch.tanh, torch.Tensor.numpy, "result is a ndarray"),
        (torch.tanh, lambda y: (y,), "result is a tuple"),
        (lambda x: (x, -x), list, "result is a list, not a tuple"),
        (lambda x: {"a": x, "b": -x}, lambda y: {"a": y["a"]}, r"result\.b is missing"),
    ],
)
@pytest.mark.parametrize("precision", [None, "fp32"])
def test_a_result_unlike_eagers_is_refused_on_every_call(model, alter, words, precision):
    fast = inference(model, backend=Altering(alter), precision=precision)
    for _ in range(2):
        with pytest.raises(tk.UsageError, match=f"altering does not return .*{words}"):
            fast(X)


def test_a_size_that_depends_on_values_may_differ_from_eagers():
    fast = inference(lambda x: x[x > 0], backend=Altering(lambda y: y[1:]))
    assert_close(fast(X), X[X > 0][1:])


def test_a_backend_may_give_the_callers_dtype_for_the_precisions():
    fast = inference(torch.neg, backend=Altering(torch.Tensor.float), precision="bf16")
    assert_close(fast(X), -X.bfloat16().float())


@pytest.mark.slow
def test_onnxruntime_keeps_a_complex_result():
    assert_close(inference(lambda x: torch.fft.fft(x), backend="onnxruntime")(X), torch.fft.fft(X))


@pytest.mark.parametrize("size", [lambda x: x.shape[0], lambda x: x.shape])
def test_a_returned_size_follows_the_input(size):
    def model(x):
        return x + 1, size(x)

    fast = tk.inference(model, backend="onnxruntime")
    for x in map(torch.randn, (5, 7)):
        assert repr(fast(x)[1]) == repr(size(x))


@pytest.mark.parametrize(
    "hide", [lambda y: deque([y]), lambda y: {y}, lambda y: lambda: y, lambda y: iter([y])]
)
def test_a_tensor_that_a_graph_cannot_return_is_refused(hide):
    fast = tk.inference(lambda x: (x + 1, hide(x * 2)), backend="onnxruntime")
    with pytest.raises(tk.UsageError, match="return them in a tuple"):
        fast(torch.randn(4))


@pytest.mark.parametrize("stage", ["alter", "on_compile"])
def test_a_full_disk_is_named(stage):
    def write(*_):
        raise RuntimeError("Saving failed") from OSError(errno.ENOSPC, "")

    with pytest.raises(tk.UsageError, match=r"disk is full.*free some space"):
        inference(torch.tanh, backend=Altering(**{stage: write}))(X)


class Gate:
    """Holds up every thread but the main one."""

    def __init__(self):
        self.reached, self.opened = threading.Event(), threading.Event()

    def __call__(self, result=None):
        if threading.current_thread() is not threading.main_thread():
            self.reached.set()
            self.opened.wait(60)
        return result


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(locks, "_WAIT_FOR_CALL_S", 0.01)
    monkeypatch.setattr(locks, "_WAIT_FOR_LATER_CALLS_S", 0.01)


def call_in_a_child_while_a_thread_waits(fast, gate):
    def child():
        try:
            sending.send(fast(X).tolist())
        except tk.UsageError as error:
            sending.send(str(error))

    receiving, sending = multiprocessing.Pipe(duplex=False)
    (thread := threading.Thread(target=fast, args=(X,))).start()
    assert gate.reached.wait(60)
    (process := multiprocessing.get_context("fork").Process(target=child)).start()
    try:
        assert receiving.poll(60), "The child hangs."
        return receiving.recv()
    finally:
        process.kill()
        process.join()
        gate.opened.set()
        thread.join()


@pytest.mark.parametrize("warm", [True, False])
def test_a_child_forked_during_another_threads_call_can_call(warm, impatient):
    fast = inference(torch.neg, backend=Altering(gate := Gate()))
    if warm:
        fast(X)
    assert call_in_a_child_while_a_thread_waits(fast, gate) == (-X).tolist()


def test_a_fork_waits_for_a_later_call_whose_backend_holds_a_lock_of_its_own():
    gate, guards = Gate(), threading.Lock()

    def guarded(result):
        assert guards.acquire(timeout=1)
        gate()
        guards.release()
        return result

    (fast := inference(torch.neg, backend=Altering(guarded)))(X)
    threading.Timer(0.2, gate.opened.set).start()
    assert call_in_a_child_while_a_thread_waits(fast, gate) == (-X).tolist()


def test_a_fork_waits_for_a_compile(impatient):
    fast = inference(torch.neg, backend=Altering(on_compile=(gate := Gate())))
    threading.Timer(0.2, gate.opened.set).start()
    assert call_in_a_child_while_a_thread_waits(fast, gate) == (-X).tolist()


def test_a_child_forked_inside_a_compile_that_does_not_end_is_told_so(impatient, monkeypatch):
    monkeypatch.setattr(locks, "_WAIT_FOR_COMPILER_S", 0.01)
    fast = inference(torch.neg, backend=Altering(on_compile=(gate := Gate())))
    assert "forked while another thread" in call_in_a_child_while_a_thread_waits(fast, gate)
