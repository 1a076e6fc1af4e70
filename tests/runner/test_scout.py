"""A case file that dies or hangs as it loads costs its own rows, and no others."""

import json

import psutil
import pytest

import toolkit as tk
from tests.analysis.rows import python
from toolkit.analysis.commands import repeat_command
from toolkit.cases.targets import makers
from toolkit.runner import scout
from toolkit.runner.processes import WorkerFailed

CASE = """\
import ctypes, os, subprocess, sys, time, torch
{top}
class Model(torch.nn.Tanh):
    def __init__(self):
        super().__init__()
        {init}
def get_inputs():
    {inputs}
    return [torch.randn(8)]
"""
SEGFAULT = "ctypes.string_at(0)"


@pytest.fixture
def case_file(tmp_path):
    def write(name, top="", init="", inputs=""):
        (file := tmp_path / f"{name}.py").write_text(CASE.format(top=top, init=init, inputs=inputs))
        return file

    return write


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(scout, "_LEAST_PATIENCE_S", 2)


def test_each_way_of_dying_gives_rows_and_the_other_targets_run(sweep, case_file, impatient):
    files = [
        case_file("segfaults", top=SEGFAULT),
        case_file("exits", init="print('goodbye'); os._exit(0)"),
        case_file("killed", inputs="os.kill(os.getpid(), 9)"),
        case_file("hangs", inputs="time.sleep(600)"),
    ]
    others = set(psutil.Process().children())
    df = sweep([*files, "instance_norm/4x10x4x4"], "eager", "fp32,fp16", timeout=4)
    assert df["status"].tolist() == ["crash"] * 6 + ["timeout"] * 2 + ["ok"] * 2
    assert df["case"].tolist()[:8:2] == [file.stem for file in files]
    assert df["message"].tolist()[:8:2] == [
        f"Loading {files[0]} died of SIGSEGV: fix line 2.",
        f"Loading {files[1]} exited with status 0: remove the exit from the file. "
        "Its last output: goodbye",
        f"Loading {files[2]} got SIGKILL, most likely out of memory: shrink the case.",
        f"Loading {files[3]} was stopped after 4 s without activity: fix line 8, or raise the "
        "timeout.",
    ]
    assert set(psutil.Process().children()) <= others


def test_resume_never_takes_such_a_row_for_done(sweep, case_file, tmp_path):
    file = case_file("flaky", inputs=f"os.path.exists(__file__ + '.mended') or {SEGFAULT}")
    target, how = f"{file}@large-mean", {"mode": "backward", "seed": 3, "resume": True}
    # Even a backend that would refuse the trial gets the file's failure.
    first = sweep(target, "onnxruntime", "fp32", **how)
    assert first[["status", "distribution"]].values.tolist() == [["crash", "large-mean"]]
    assert f"{target} -b onnxruntime -p fp32 --mode backward --seed 3" in repeat_command(
        first.iloc[0]
    )
    (tmp_path / "flaky.py.mended").touch()
    assert sweep(target, "onnxruntime", "fp32", **how)["status"].tolist() == ["unsupported"]


def test_a_load_that_keeps_working_may_outlast_the_timeout_but_not_forever(
    case_file, impatient, monkeypatch
):
    spins = "import time\nend = time.time() + 4\nwhile time.time() < end: sum(range(9999)); "
    spins += "time.sleep(0.001)"
    (builds,) = makers(
        case_file("builds", top=f"subprocess.run([sys.executable, '-c', {spins!r}])")
    )
    (sleeps,) = makers(case_file("sleeps", top="time.sleep(1)"))
    (loops,) = makers(case_file("loops", init="while True: pass"))
    with scout.Scout(timeout=0.01) as trying:
        trying.try_loading(builds)
        trying.try_loading(sleeps)
        monkeypatch.setattr(scout, "_BUSY_FACTOR", 0.5)
        with pytest.raises(WorkerFailed, match="stopped after 1 s: fix line 6"):
            trying.try_loading(loops)


@pytest.mark.slow
def test_a_file_that_raises_is_still_a_wrong_call(sweep, case_file, tmp_path):
    with pytest.raises(tk.UsageError, match=r"cannot build .*ZeroDivisionError.*fix line 8"):
        sweep([case_file("healthy"), case_file("raises", inputs="1 / 0")], "eager", "fp32")
    assert not (tmp_path / "runs.db").exists()


@pytest.mark.slow
@pytest.mark.parametrize("tool", ["explain", "repair"])
def test_a_tool_that_takes_one_case_gets_an_error(case_file, tool):
    with pytest.raises(WorkerFailed, match="SIGSEGV: fix line 6") as raised:
        getattr(tk, tool)(case_file("segfaults", init=SEGFAULT), "fp16")
    assert raised.value.status == "crash"


def test_other_targets_start_no_scout(sweep, monkeypatch):
    monkeypatch.setattr(scout, "Process", lambda *args: pytest.fail("A scout was started."))
    df = sweep(["conv3d/small", *tk.grid("instance_norm")], "eager", "fp32", device="cuda:63")
    assert df["status"].tolist() == ["unavailable"] * 2


@pytest.mark.slow
def test_the_command_fails_its_check_and_the_rows_travel(case_file, tmp_path):
    store, other, csv = (tmp_path / name for name in ("a.db", "b.db", "rows.csv"))
    file = case_file("aborts", top="os.abort()")
    options = "-b", "eager", "-p", "fp32", "--store", store, "--check"
    done = python("-m", "toolkit", "sweep", file, *options)
    assert (done.returncode, "SIGABRT" in done.stdout) == (1, True)
    python("-m", "toolkit", "export", csv, "--store", store)
    python("-m", "toolkit", "import", csv, "--store", other)
    shown = python("-m", "toolkit", "results", "--store", other, "--format", "json")
    assert [(r["case"], r["status"]) for r in json.loads(shown.stdout)] == [("aborts", "crash")]
