"""Which failures count as one, on the outcomes of real trials with planted faults."""

from dataclasses import dataclass, replace
from pathlib import Path

import pytest
import torch

import toolkit as tk
from toolkit.backends.contract import Backend, Compiled, Evidence, Unsupported
from toolkit.backends.registry import cache_environment
from toolkit.base.precisions import FP32
from toolkit.base.settings import Settings
from toolkit.cases.frozen import FrozenCase
from toolkit.diagnose.scanning.signature import Signature
from toolkit.runner.messages import as_outcome
from toolkit.trial.failures import describe_failure
from toolkit.trial.stages import CaseRunner

PREAMBLE = "[Runtime] : 1 : FAIL : Non-zero status returned while running the node named conv_3 :"


@dataclass(frozen=True)
class Planted(Backend):
    name = "planted"
    differentiable = True
    fault: object = None
    eager_ops: tuple = ()

    def compile(self, program):
        def run(x):
            return self.fault(program.module(x)) if self.fault else program.module(x)

        return Compiled(run, lambda rerun: Evidence(fallback=dict(self.eager_ops)))


def of_trial(backend, mode="forward"):
    frozen = FrozenCase.of(tk.Case(torch.nn.Tanh(), torch.randn(4, 3)), Settings(mode=mode))
    outcome = CaseRunner(frozen, torch.device("cpu")).run(backend, FP32, timed=False)
    return Signature.of(replace(outcome, row=outcome.row | {"message": ""}))


def of_call(function, *args, stage="run"):
    with pytest.raises(Exception) as caught:
        function(*args)
    return Signature.of(as_outcome(describe_failure(caught.value, stage)))


def throw(error):
    raise error


def wrap(error):
    try:
        throw(error)
    except Exception as inner:
        raise RuntimeError("The runtime failed.") from inner


@pytest.mark.parametrize("surface", [throw, wrap])
@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("7 is outside [1, 2] at 0x7f in /a/b.cpp", "-12 is outside [3, 4, 5] at 0xabc in /c.cpp"),
        ("bad shape {1,2} or (3,)", "bad shape {4,5,6} or ()"),
        ("no kernel c7abcdefgh2jklmnopq for 3x4", "no kernel cxy3zzzzzzzzzzzzz4z for 1x2x8"),
        ("bad graph\n\nconv, add", "bad graph\n\nconv, pad, relu"),
    ],
)
def test_one_fault_at_two_sizes_is_one_failure(surface, one, other):
    assert of_call(surface, RuntimeError(one)) == of_call(surface, RuntimeError(other))


@pytest.mark.parametrize("surface", [throw, wrap])
@pytest.mark.parametrize(
    ("one", "other"),
    [
        (IndexError("7 is outside"), KeyError("7 is outside")),
        (RuntimeError("no kernel"), RuntimeError("bad stride")),
        (RuntimeError(f"{PREAMBLE} no kernel"), RuntimeError(f"{PREAMBLE} bad stride")),
        (RuntimeError("It failed:\n  no kernel"), RuntimeError("It failed:\n  bad stride")),
        (RuntimeError("error code 3"), RuntimeError("error code 7")),
    ],
)
def test_two_faults_from_one_line_are_two_failures(surface, one, other):
    assert of_call(surface, one).description != of_call(surface, other).description


def test_the_line_and_the_stage_tell_failures_apart():
    def check(first):
        if first:
            raise AssertionError
        raise AssertionError

    assert of_call(check, True) == of_call(check, True) != of_call(check, False)
    assert "AssertionError at test_signature.py" in of_call(check, True).description
    assert of_call(check, True, stage="compile") != of_call(check, True)
    assert of_call(throw, Unsupported("no")) is None


def test_a_line_of_generated_code_does_not_tell_failures_apart():
    (folder,) = cache_environment().values()
    one, other = (compile("\n" * n + "1 / 0", Path(folder, f"{n}.py"), "exec") for n in (1, 2))
    assert of_call(exec, one) == of_call(exec, other)


def test_a_wrong_result_is_described_by_what_is_wrong_with_it():
    seen = []
    faults = {
        "an output": lambda y: 1.1 * y,
        "the result's shape or dtype": lambda y: y[1:],
        "a result that depends on earlier calls": lambda y: (seen.append(y), seen[0])[1],
    }
    assert [of_trial(Planted(fault)).description for fault in faults.values()] == list(faults)
    doubled_gradient = Planted(lambda y: 2 * y - y.detach())
    assert of_trial(doubled_gradient, "backward").description == "a gradient or an update"
    assert of_trial(Planted()) is None


def test_fallbacks_differ_by_their_ops_and_not_by_their_counts():
    one = of_trial(Planted(eager_ops=(("pad", 1), ("conv", 1))))
    assert one == of_trial(Planted(eager_ops=(("conv", 3), ("pad", 1))))
    assert one != of_trial(Planted(eager_ops=(("pad", 1),)))
