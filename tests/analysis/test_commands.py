import ast
import json
import shlex
import subprocess
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import toolkit as tk
from tests.analysis.rows import frame, row
from toolkit.analysis.commands import deploy_line, repeat_command
from toolkit.analysis.groups import complete
from toolkit.analysis.wording import records
from toolkit.backends.registry import find_backend
from toolkit.base.home import default_store
from toolkit.cli import main

MODEL = """
import torch

Model = torch.nn.Linear


def get_init_inputs():
    return [4, 4]


def get_inputs():
    return [torch.randn(2, 4)]
"""
# Trials on a device that is not there get their keys and their rows, without any work.
NOWHERE = {"device": "cuda:63", "progress": lambda *_: None}


def one(**changes):
    return records(complete(frame(row(**changes))))[0]


def as_in_format_1(rows):
    return rows.drop(columns=["tool", "target", "settings"])


def repeated(rows, store):
    """What each row's command stores, when a real shell splits it into words."""
    for trial in records(complete(rows)):
        script = f"printf '%s\\0' {repeat_command(trial)}"
        words = subprocess.run(["sh", "-c", script], capture_output=True, check=True, text=True)
        program, *arguments = words.stdout.split("\0")[:-1]
        assert (program, main([*arguments, "--store", str(store)])) == ("opgauge", 0)
    return tk.load(store)


@pytest.mark.parametrize(
    ("target", "options"),
    [
        ("instance_norm/1d", {"seed": 3, "threads": 2, "mode": "backward", "rtol": 1e-3}),
        ("conv_norm_pool:shape=2x2x6x6", {"mode": "train", "steps": 2, "lr": 0.05}),
        ("instance_norm/1d", {"timing_budget": 2.0}),
        ("fc_add_layer_norm:shape=2x4:n=4:addend_shape=4,", {"stress": True, "seed": 1}),
        (lambda: tk.grid("conv3d", shape=(1, 3, 6, 8, 8), padding=(0, 1, 1), seed=5), {}),
    ],
)
def test_the_command_gives_the_same_trial_again(target, options, tmp_path):
    target = target() if callable(target) else target
    backend = "inductor:mode=max-autotune"
    rows = tk.sweep(target, backend, "bf16", store=tmp_path / "a.db", **options, **NOWHERE)
    again = repeated(rows, tmp_path / "b.db")
    assert list(again["trial_key"]) == list(rows["trial_key"])
    assert list(again["settings"]) == list(rows["settings"])
    old = repeated(as_in_format_1(rows), tmp_path / "c.db")
    assert list(old["trial_key"]) == list(rows["trial_key"])


def test_a_case_files_path_is_quoted(tmp_path, monkeypatch):
    file = tmp_path / "it's $HOME; `a` b.py"
    file.write_text(MODEL)
    rows = tk.sweep(file, "eager", "fp16", store=tmp_path / "a.db", stress=True, seed=2, **NOWHERE)
    rows = rows.iloc[[0, -1]]
    assert list(repeated(rows, tmp_path / "b.db")["trial_key"]) == list(rows["trial_key"])
    monkeypatch.chdir(tmp_path)
    old = repeated(as_in_format_1(rows), tmp_path / "c.db")
    assert list(old["trial_key"]) == list(rows["trial_key"])


def test_a_python_object_has_no_command_even_if_a_family_made_it(tmp_path):
    (edited,) = tk.grid("softmax_linear", hidden=4, batch=2)
    with torch.no_grad():
        next(edited.model.parameters()).add_(1)
    cases = [tk.Case(torch.nn.ReLU(), (torch.randn(4),)), edited]
    rows = tk.sweep(cases, "eager", "fp32", store=tmp_path / "a.db", **NOWHERE)
    assert [repeat_command(trial) for trial in records(complete(rows))] == ["", ""]


def test_the_command_repeats_the_data_and_metric_into_the_store_that_is_named(tmp_path):
    (file := tmp_path / "m.py").write_text(MODEL)
    np.save(data := tmp_path / "my data.npy", np.ones((4, 4), "float32"))
    store = tmp_path / "my runs.db"
    rows = tk.sweep(file, "eager", "fp32", data=data, metric="cosine", store=store, **NOWHERE)
    (trial,) = records(complete(rows))
    assert main(shlex.split(repeat_command(trial, store))[1:]) == 0
    assert list(tk.load(store)["trial_key"]) == [trial["trial_key"]] * 2
    for unnamed in (None, default_store(), tmp_path / "export.parquet"):
        assert "--store" not in repeat_command(trial, unnamed)


def test_a_target_cannot_pose_as_an_option():
    assert shlex.split(repeat_command(one(target="--store=x")))[-2:] == ["--", "--store=x"]


def test_the_deploy_line_runs_the_model_in_that_precision_over_its_range():
    span = {"min": [1, 4], "opt": [2, 4], "max": [8, 4]}
    line = deploy_line(one(precision="bf16", params=json.dumps({"dynamic": {"input": span}})))
    layer, x = torch.nn.Linear(4, 3).eval(), torch.randn(5, 4)
    wanted = torch.nn.functional.linear(
        x.bfloat16(), layer.weight.bfloat16(), layer.bias.bfloat16()
    )
    names = {"model": layer}
    exec(line, names)
    assert torch.equal(names["model"](x).float(), wanted.float())
    assert "max=(8, 4)" in line


@pytest.mark.parametrize(
    "options", [{"opset": 21, "reload": False}, {"engine_dir": "C:/engines", "opset": 21}]
)
def test_the_deploy_line_passes_the_backends_options(options):
    def inference(model, backend, precision, **more):
        return find_backend(backend, **more)

    names = {"tk": SimpleNamespace(inference=inference), "model": None}
    exec(deploy_line(one(backend="tensorrt", options=options)).split("\n")[-1], names)
    assert names["model"].options == options


def test_a_cases_name_does_not_make_it_repaired():
    assert "fixed" not in deploy_line(one(case="Net (repaired)"))
    assert "fixed.model" in deploy_line(one(case="Net", repaired=True))
    assert "tuned.model" in deploy_line(one(case="Net", repaired=True, tool="tune"))


def test_a_repaired_row_deploys_the_repaired_model_and_not_the_one_that_overflows(tmp_path):
    layers = [torch.nn.Linear(4, 4, bias=False) for _ in range(2)]
    for layer, gain in zip(layers, (1e3, 1e-3), strict=True):
        layer.weight.data = gain * torch.eye(4)
    model, x = torch.nn.Sequential(*layers).eval(), torch.full((2, 4), 300.0)
    quickly = {"store": tmp_path / "s.db", "timing_budget": 0.01, "progress": False}
    fixed = tk.repair(tk.Case(model, (x,)), "fp16", **quickly)
    assert list(fixed.rows["status"]) == ["nonfinite", "ok"]
    names = {"case": tk.Case(model, (x,))}
    exec(deploy_line(records(complete(fixed.rows))[-1]), names)
    assert torch.allclose(names["model"](x).float(), x, rtol=1e-2)


def test_names_stay_strings_in_the_deploy_line():
    backend = 'x"); import os; ("\\'
    _, statement = ast.parse(deploy_line(one(backend=backend, options={"a": 1}))).body
    assert statement.value.keywords[0].value.value == f"{backend}:a=1"


@pytest.mark.parametrize("changes", [{"mode": "train"}, {"status": "inaccurate"}])
def test_only_a_correct_forward_trial_is_deployed(changes):
    assert deploy_line(one(**changes)) == ""
