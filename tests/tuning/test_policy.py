"""The order of the search, on made-up results."""

import pytest
import torch

from toolkit.backends.registry import find_backend
from toolkit.base.precisions import find_precision
from toolkit.diagnose.mixes import Mix
from toolkit.runner.machine import native_precisions
from toolkit.tuning.budget import Budget
from toolkit.tuning.candidates import Candidate, Menu, Result
from toolkit.tuning.policy import LayerSearch, Standings

MIXES = [Mix(("a",), (), 0.1), Mix(("a", "b"), (), 0.3), Mix(("a", "b", "c"), (), 0.5)]
MENU = [
    ["openvino int8"],
    ["onnxruntime int8"],
    ["openvino fp32"],
    ["inductor:aot=true fp32", "inductor:freezing=true fp32"],
    ["eager bf16"],
    ["onnxruntime int8-dynamic"],
]


def candidate(text):
    backend, precision = text.split()
    return Candidate(find_backend(backend), find_precision(precision))


def search(figures, menu=MENU):
    """`figures` has the speed-up and the drop, or the status, of all that may be tried."""
    groups = [[candidate(text) for text in group] for group in menu]
    standings, tried = Standings(Budget(0.01, "score_drop"), True, Menu(groups, [])), []
    while steps := standings.next_steps():
        if isinstance(step := steps[0], LayerSearch):
            standings.mixes[step.parent] = MIXES
            continue
        found = figures[step.label]
        status, (speedup, drop) = ("ok", found) if isinstance(found, tuple) else (found, (0, 1))
        row = {"backend": step.backend.name, "options": "{}", "precision": step.precision.name}
        row |= {"status": status, "stage": "compile", "emulated": False}
        standings.results[step] = Result(step, row | {"speedup": speedup, "error": drop}, drop, 1)
        tried.append(step.label)
    assert tried == list(figures)
    return standings


def test_a_loser_gets_no_other_options_calibrators_or_mixes():
    standings = search(
        {
            "openvino int8": (5, 0),
            "onnxruntime int8": (2, 0.5),
            "openvino fp32": (1.5, 0),
            "inductor:aot=true fp32": (1.2, 0),
        }
    )
    assert [result.candidate.label for result in standings.finalists()] == ["openvino int8"]


def test_a_fast_miss_gets_calibrators_while_they_help_and_then_ever_safer_mixes():
    best = "openvino int8:calibrator=percentile"
    standings = search(
        {
            "openvino int8": (5, 0.2),
            "onnxruntime int8": (1, 0.5),
            "openvino fp32": (1.5, 0),
            best: (5, 0.1),
            "openvino int8:calibrator=mse": (5, 0.15),
            "inductor:aot=true fp32": (1.1, 0),
            f"{best} with 1 layer in fp32": (4, 0.02),
            f"{best} with 2 layers in fp32": (3, 0.005),
        }
    )
    (leader,) = standings.finalists()
    standings.refuted[leader.candidate] = leader
    assert [step.label for step in standings.next_steps()] == [f"{best} with 3 layers in fp32"]


def test_a_refused_graph_is_split_and_what_cannot_be_bundled_wins_only_alone():
    menu = [["onnxruntime fp32"], MENU[3]]
    figures = {"onnxruntime fp32": "unsupported", "inductor:aot=true fp32": (2, 0)}
    figures |= {"inductor:freezing=true fp32": (3, 0), "onnxruntime:partial=true fp32": (4, 0)}
    assert search(figures, menu).finalists()[0].candidate.spec == "inductor:aot=true"
    figures["inductor:aot=true fp32"] = "unsupported"
    assert search(figures, menu).finalists()[0].candidate.spec == "onnxruntime:partial=true"


def test_eager_in_16_bits_is_tried_only_if_no_compiler_helps():
    menu = [["openvino fp32"], ["eager bf16"]]
    search({"openvino fp32": (1.5, 0)}, menu)
    search({"openvino fp32": (0.5, 0), "eager bf16": (2, 0)}, menu)


def test_a_model_that_raises_in_16_bits_is_autocast():
    search({"openvino bf16": "error", "openvino amp-bf16": "error"}, [["openvino bf16"]])


@pytest.mark.parametrize("features", [{}, {"avx512_bf16": True}])
def test_bf16_is_a_candidate_only_on_a_processor_that_has_it(features, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: features)
    cpu, int8 = torch.device("cpu"), find_precision("int8")
    names = [precision.name for precision in native_precisions(cpu)]
    assert ("bf16" in names, "fp16" in names, "fp8" in names) == (bool(features), False, False)
    assert len(find_backend("openvino").variants(int8, cpu)) == 1 + bool(features)
    assert not find_backend("inductor").variants(int8, cpu)
