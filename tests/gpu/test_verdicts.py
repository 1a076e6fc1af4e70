"""The floor's limits were set on a CPU. A GPU's kernels sum in other orders, and must fit too."""

import pytest
import torch
from torch import nn

import toolkit as tk
from benchmarks.faults import FAULTS, NORM, Planted
from benchmarks.verdicts import draw_case
from toolkit.cases.catalog import FAMILIES
from toolkit.cases.targets import resolve, stressed

ALARMS = ("inaccurate", "nonfinite")


@pytest.mark.parametrize("mode", ["forward", "backward"])
@pytest.mark.parametrize("precision", ["fp32", "tf32", "fp16", "bf16"])
def test_healthy_kernels_raise_no_alarm_at_random_shapes(trial, device, precision, mode):
    seeds = range(1 if device == "cpu" else 4)
    cases = [draw_case(family, seed, False) for family in FAMILIES for seed in seeds]
    rows = [trial(case, "eager", precision, mode, device=device).row for case in cases]
    assert [row["message"] for row in rows if row["status"] not in ("ok", "ill_conditioned")] == []


@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
def test_a_long_sum_passes(trial, device, precision):
    """cuBLAS splits such a sum, and by default may add the parts in 16 bits."""
    case = tk.Case(torch.matmul, (torch.randn(8, 32768) / 16, torch.randn(32768, 8) / 16))
    row = trial(case, "eager", precision, device=device).row
    assert row["status"] == "ok", row["message"]


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_caught_where_the_same_kernels_pass(trial, device, fault):
    mode, (family, *_) = FAULTS[fault]
    (given,) = resolve("instance_norm/4x10x4x4") if family == NORM else [draw_case(family, 7, True)]

    def status(case, backend, precision):
        return trial(case, backend, precision, mode, device=device).row["status"]

    for precision in ("fp32",) if device == "cpu" else ("fp32", "bf16"):
        exposing = (c for c in stressed(given) if status(c, Planted(fault), precision) in ALARMS)
        assert (case := next(exposing, None)), f"no distribution exposed it in {precision}"
        assert status(case, Planted(), precision) == "ok"


def test_a_model_may_compute_on_the_cpu_too(trial, device):
    case = tk.Case(lambda x: x / torch.tensor(3.0).sqrt(), torch.randn(64))
    row = trial(case, device=device).row
    assert row["status"] == "ok", row["message"]


@pytest.mark.parametrize("mode", ["backward", "train"])
def test_a_gradient_that_is_zero_on_paper_does_not_make_a_model_random(trial, device, mode):
    model = nn.Sequential(
        nn.Conv2d(3, 8, 3), nn.InstanceNorm2d(8), nn.Upsample(scale_factor=1.7, mode="bilinear")
    )
    case = tk.Case(model, torch.randn(4, 3, 12, 12), loss=lambda y: y.sin().mean())
    row = trial(case, mode=mode, device=device).row
    assert row["status"] == "ok", row["message"]
