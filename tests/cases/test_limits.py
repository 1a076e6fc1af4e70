import numpy as np
import psutil
import pytest
import torch

import toolkit as tk
from toolkit.cases.targets import resolve

HUGE = "1000x1000x1000x1000"


@pytest.fixture
def sweep(tmp_path):
    yield lambda target, **limits: tk.sweep(target, "eager", store=tmp_path / "r.db", **limits)
    assert not (tmp_path / "r.db").exists()


@pytest.mark.parametrize(
    "target",
    [
        f"instance_norm:shape={HUGE}",
        "softmax_linear:hidden=1000000:batch=1",
        "fc_add_layer_norm:n=1000000000000",
        "conv3d:max_shape=1000000000x3x6x32x32",
        "conv3d:padding=10000",
        tk.Case(torch.sin, torch.zeros(1).expand(10**12)),
        tk.Case(lambda x, table=torch.zeros(1).expand(10**12): x, torch.ones(2)),  # noqa: B008
        tk.Case(lambda x: x, np.broadcast_to(0.0, 10**12)),
        tk.Case(lambda x: x, torch.ones(2), dynamic={"x": tk.ShapeRange((1,), (2,), (10**12,))}),
    ],
    ids=str,
)
def test_a_huge_case_is_refused_before_it_is_allocated(sweep, target):
    with pytest.raises(tk.UsageError, match=r"bytes, over the limit .*max_case_bytes"):
        sweep(target)


@pytest.mark.parametrize(
    "tensor",
    [
        "torch.randn(10**6, 10**6)",
        "torch.randint(5, (10**12,))",
        "torch.ones([10**12])",
        "torch.arange(10**12)",
        "torch.eye(10**6)",
        "torch.normal(0, 1, size=(10**12,), generator=torch.Generator(), device='cpu')",
        "torch.randperm(10**12)",
        "torch.linspace(0, 1, 10**12)",
        "torch.ones(10**6).repeat(10**6)",
        "torch.ones(1).new_zeros(10**12)",
        "torch.rand_like(torch.ones(1).expand(10**12))",
    ],
)
def test_so_is_one_from_a_file(tmp_path, tensor):
    file = tmp_path / "huge.py"
    file.write_text(f"import torch\nModel = torch.nn.ReLU\nget_inputs = lambda: [{tensor}]\n")
    with pytest.raises(tk.UsageError, match=r"huge\.py needs at least .* over the limit"):
        resolve(file)


def test_a_sweep_holds_a_file_to_its_own_limit(sweep, tmp_path):
    (file := tmp_path / "big.py").write_text(
        "import os, torch\nModel = torch.nn.ReLU\n"
        "get_inputs = lambda: [torch.ones(10**6), os.abort()]\n"
    )
    with pytest.raises(tk.UsageError, match=r"big\.py needs at least .* over the limit of 1,000 "):
        sweep(file, max_case_bytes=1000)


def test_the_limit_on_bytes_can_be_moved_but_not_past_the_machines_memory():
    with pytest.raises(tk.UsageError, match="over the limit of 1,000 "):
        tk.grid("instance_norm", max_case_bytes=1000)
    with pytest.raises(tk.UsageError, match="this machine has"):
        tk.grid("instance_norm", shape=(1000,) * 4, max_case_bytes=10**15)


def test_what_takes_no_memory_is_not_counted(tmp_path):
    (file := tmp_path / "plans.py").write_text(
        "import torch\nModel = torch.nn.ReLU\nwith torch.device('meta'): torch.empty(10**12)\n"
        "get_inputs = lambda: [torch.vmap(torch.ones_like)(torch.eye(2))]\n"
    )
    assert tk.load_case(file).args[0].shape == (2, 2)


def test_a_grid_stops_before_it_fills_the_memory(monkeypatch):
    memory = psutil.virtual_memory()._replace(available=30_000)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    with pytest.raises(tk.UsageError, match="Only 7 of the grid's 9 cases"):
        tk.grid("instance_norm", shape=(1, 1, 1000), seed=range(9))


def test_the_default_limit_follows_the_free_memory(sweep, monkeypatch):
    memory = psutil.virtual_memory()._replace(available=10**6)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    with pytest.raises(tk.UsageError, match=r"400,000 bytes.* only 1,000,000 are free"):
        sweep(tk.Case(torch.sin, torch.ones(10**5)))
    assert tk.grid("instance_norm", shape=(1, 1, 10**5), max_case_bytes=10**6)


def test_trials_are_counted_before_any_case_is_built(sweep):
    with pytest.raises(tk.UsageError, match="1,000,000,000,000 trials"):
        tk.grid("softmax_linear", hidden=range(1, 10**6 + 1), batch=range(1, 10**6 + 1))
    with pytest.raises(tk.UsageError, match=r"6 trials, over the limit of 5"):
        sweep([f"instance_norm:shape={HUGE}"] * 2, precisions="fp32,fp16,bf16", max_trials=5)
    with pytest.raises(tk.UsageError, match="over the limit of 3"):
        sweep("conv3d/small", precisions="fp32", stress=True, max_trials=3)


@pytest.mark.parametrize(
    "case",
    [
        *tk.grid("conv3d", stride=(1, 2, 2), padding=[(0, 1, 1), "valid"]),
        *tk.grid("fc_add_layer_norm", addend_shape=(256,), activation=["", "relu"], epsilon=1e-3),
        *resolve(["conv3d/small", "conv3d/small@large-mean"]),
    ],
    ids=str,
)
def test_a_cases_target_makes_it_again(case):
    (again,) = resolve(case._origin.target)
    assert again._origin == case._origin


def test_a_models_outputs_count_and_cost_only_its_own_rows(tmp_path):
    (file := tmp_path / "outer.py").write_text(
        "import torch\nclass Model(torch.nn.Module):\n"
        "    def forward(self, x): return x[:, None].expand(-1, 10**9)\n"
        "get_inputs = lambda: [torch.ones(1000)]\n"
    )
    span = {"x": tk.ShapeRange((2,), (2,), (600,))}
    ranged = tk.Case(lambda x: x.outer(x), torch.ones(2), name="ranged", dynamic=span)
    targets = [file, ranged, tk.Case(torch.sin, torch.randn(8))]
    options = {"store": tmp_path / "r.db", "max_case_bytes": 2**20, "timing_budget": 0.01}
    with pytest.raises(tk.UsageError, match=r"outer: .* 4,000,000,004,000 bytes.* ranged: .*limit"):
        tk.sweep(targets, "eager", "fp32", **options)
    assert tk.load(options["store"])["status"].tolist() == ["error", "error", "ok"]
    rows = tk.sweep(ranged, "eager", ["fp32", "bf16"], keep_going=True, **options)
    assert rows["message"].str.contains("1,442,400 bytes, over the limit of 1,048,576").all()


def test_outputs_that_do_not_fit_into_free_memory_are_an_error_row(tmp_path):
    entries = psutil.virtual_memory().total // 8
    case = tk.Case(lambda x: x.expand(entries), torch.ones(1))
    row = tk.sweep(case, "eager", "fp32", store=tmp_path / "r.db", keep_going=True).iloc[0]
    assert row["status"] == "error" and row["message"].startswith("With its outputs")
