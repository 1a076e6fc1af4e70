"""A row is the same whatever else is in the sweep."""

import os
import threading

import pytest
import torch

import toolkit as tk
from toolkit.backends import Backend, Compiled, Evidence
from toolkit.runner.torch_settings import global_settings

CASE = """
import torch
{top}
class Model(torch.nn.Tanh):
    pass
def get_inputs():
    return [torch.randn(8, device="cpu")]
"""
SWITCHES = [
    "torch.backends.mkldnn.enabled = False",
    "torch.set_default_dtype(torch.float64)",
    "torch.set_default_device('meta')",
    "torch.autograd.set_detect_anomaly(True)",
    "torch.use_deterministic_algorithms(True)",
    "torch.set_flush_denormal(True)",
    "os.environ['SET_BY_A_MODEL'] = '1'",
    "torch.nn.functional.gelu = torch.nn.functional.relu",
    "torch._inductor.config.freezing = True",
    "threading.Thread(target=threading.Event().wait, daemon=True).start()",
]


class Reporting(Backend):
    """Puts what it finds of its process into the row's message."""

    name = "reporting"

    def compile(self, program):
        patches = hasattr(torch, "patched"), torch.nn.functional.gelu.__name__
        others = os.getenv("SET_BY_A_MODEL"), torch._inductor.config.freezing
        note = repr((global_settings(), patches, others, threading.active_count()))
        return Compiled(program.module, lambda rerun: Evidence(note=note))


def switching(code):
    def model(x):
        exec(code)
        return x.tanh()

    return tk.Case(model, torch.randn(8), name=code)


def test_no_file_or_model_changes_the_process_of_another_case(sweep, tmp_path):
    files = []
    for number, top in enumerate([*SWITCHES[:2], "torch.patched = True"]):
        files.append(tmp_path / f"switch{number}.py")
        files[-1].write_text(CASE.format(top=top))
    bystanders = [tk.Case(torch.sin, torch.randn(size + 2)) for size in range(len(SWITCHES) + 2)]
    culprits = [files, *map(switching, SWITCHES), []]
    before = global_settings()
    df = sweep(list(zip(bystanders, culprits, strict=True)), Reporting(), "fp32")
    assert global_settings() == before
    assert df.loc[df["case"] == "sin", "status"].tolist() == ["ok"]
    assert df.loc[df["case"].str.startswith("sin"), "message"].nunique() == 1
    # Each file's own trials do run as it asks.
    assert df.loc[df["family"] == "file", "message"].nunique() == len(files)


class Identifying(Backend):
    name = "identifying"

    def compile(self, program):
        os.environ["SET_BY_A_COMPILER"] = os.getenv("SET_BY_A_COMPILER", "") + "1"
        return Compiled(program.module, lambda rerun: Evidence(note=str(os.getpid())))


def test_cases_that_change_nothing_share_a_process(sweep):
    cases = [tk.Case(torch.nn.Linear(4, 4), torch.randn(2, 4)), "conv3d:shape=1x2x4x4x4:filters=2"]
    assert sweep(cases, Identifying(), "fp32")["message"].nunique() == 1


def test_files_in_two_folders_each_get_the_module_beside_them(sweep, tmp_path):
    for activation in ("Tanh", "ReLU"):
        (folder := tmp_path / activation).mkdir()
        (folder / "layers.py").write_text(f"from torch.nn import {activation} as Model")
        (folder / "case.py").write_text(CASE.format(top="") + "from layers import Model\n")
    df = sweep([tmp_path / "Tanh/case.py", tmp_path / "ReLU/case.py"], "eager", "fp32")
    assert df["case"].tolist() == ["case", "case #2"]
    assert [kernel.partition("[")[0] for kernel in df["kernels"]] == ["tanh", "relu"]


@pytest.fixture
def other_defaults():
    torch.set_default_dtype(torch.float64)
    with torch.device("meta"):
        yield
    torch.set_default_dtype(torch.float32)


def test_a_family_is_the_same_case_under_any_defaults(request):
    (usual,) = tk.grid("conv3d")
    request.getfixturevalue("other_defaults")
    assert tk.grid("conv3d")[0]._origin == usual._origin


def test_a_model_that_patches_its_process_keeps_it_for_its_own_trials(sweep):
    def marks(x):
        os.environ["SET_BY_A_MODEL"] = "1"
        return x.sin()

    cases = [tk.Case(model, torch.randn(4)) for model in (marks, torch.sin)]
    first, second, other, _ = sweep(cases, Identifying(), "fp32,fp64")["message"]
    assert first == second != other


def test_autocast_that_a_file_turns_on_does_not_change_a_precision(trial):
    with torch.autocast("cpu", torch.bfloat16):
        row = trial(tk.Case(torch.nn.Linear(16, 16), torch.randn(4, 16))).row
    assert (row["status"], row["error"] < 1e-6) == ("ok", True)
