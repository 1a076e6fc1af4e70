import sys

import pytest
import torch
from torch import nn

import toolkit as tk
from toolkit.backends import Backend, Compiled


def test_flops_and_bytes_follow_the_formula(trial):
    case = tk.Case(nn.Linear(64, 32, bias=False), torch.randn(16, 64))
    wide, narrow = trial(case).row, trial(case, precision="bf16").row
    assert wide["flops"] == narrow["flops"] == 2 * 16 * 64 * 32
    assert wide["bytes"] == 2 * narrow["bytes"] == 4 * (16 * 64 + 64 * 32 + 16 * 32)
    least_ms = max(wide["flops"] / wide["peak_gflops"], wide["bytes"] / wide["peak_gbps"]) / 1e6
    assert wide["roofline_share"] == pytest.approx(least_ms / wide["latency_ms"])


def test_only_the_rows_of_an_embedding_that_are_read_count(trial):
    row = trial(tk.Case(nn.Embedding(10_000, 8), torch.arange(4))).row
    assert row["bytes"] == 4 * 8 + 2 * (4 * 8 * 4)


@pytest.mark.parametrize(
    ("target", "precision", "emulated"),
    [
        ("conv3d/small", "amp-bf16", False),
        ("conv3d/small", "tf32", True),
        ("instance_norm/1d", "amp-bf16", True),
        ("instance_norm/1d", "o2-bf16", False),
        (tk.Case(lambda x: (x.float() @ x.float()).to(x.dtype), torch.rand(8, 8)), "fp16", True),
    ],
)
def test_a_request_that_computed_in_float32_is_emulated(trial, target, precision, emulated):
    assert trial(target, precision=precision).row["emulated"] is emulated


def test_a_backend_that_widens_without_saying_so_is_emulated(trial):
    class Widening(Backend):
        name = "widening"

        def compile(self, program):
            return Compiled(lambda x: program.module(x.float()))

    assert trial(tk.Case(torch.sin, torch.rand(8)), Widening(), "fp16").row["emulated"]


def test_top1_agreement_is_given_for_logits_alone(trial):
    torch.manual_seed(0)
    model, x = nn.Linear(8, 200), torch.randn(500, 8)
    exact = (x.double() @ model.weight.double().T + model.bias).argmax(-1)
    row = trial(tk.Case(model, x), precision="bf16").row
    agreeing = (model.bfloat16()(x.bfloat16()).argmax(-1) == exact).double().mean().item()
    assert row["top1_agreement"] == agreeing < 1
    assert trial(tk.Case(torch.sin, x)).row["top1_agreement"] is None


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's high-water mark")
def test_peak_memory_sees_a_temporary_that_is_gone_by_the_end(trial):
    case = tk.Case(lambda x: x.repeat(2**11, 1).amax(0), torch.randn(2**12))
    assert 31 < trial(case).row["peak_memory_mb"] < 40


@pytest.mark.parametrize(
    ("layer", "flops"),
    [
        (nn.LSTM(64, 64), 2 * 128 * 8 * 64 * 64),
        (
            nn.TransformerEncoderLayer(64, 2, 256, batch_first=True),
            2 * 128 * 12 * 64 * 64 + 4 * 128 * 32 * 64,
        ),
    ],
)
def test_a_layer_that_runs_as_one_op_counts_its_matmuls(trial, layer, flops):
    assert trial(tk.Case(layer, torch.randn(4, 32, 64))).row["flops"] == pytest.approx(
        flops, rel=0.05
    )
