"""A case file that misbehaves as it loads costs its own rows, and no others."""

import contextlib
import json
import os

import psutil
import pytest

import toolkit as tk
from tests.analysis.rows import python
from toolkit.analysis.commands import repeat_command
from toolkit.base.settings import Settings
from toolkit.cases.targets import factories
from toolkit.diagnose import WorkerFailed
from toolkit.runner import loading
from toolkit.runner.worker import Worker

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
    monkeypatch.setattr(loading, "_LEAST_PATIENCE_S", 2)


@pytest.mark.own_supervisor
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


@pytest.mark.slow
def test_a_load_that_keeps_working_may_outlast_the_timeout_but_not_forever(
    case_file, impatient, monkeypatch
):
    spins = "import time\nend = time.time() + 4\nwhile time.time() < end: sum(range(9999)); "
    spins += "time.sleep(0.001)"
    (builds,) = factories(
        case_file("builds", top=f"subprocess.run([sys.executable, '-c', {spins!r}])")
    )
    (sleeps,) = factories(case_file("sleeps", top="time.sleep(1)"))
    (loops,) = factories(case_file("loops", init="while True: pass"))
    settings = Settings(timeout=0.01)
    with contextlib.closing(Worker("cpu")) as worker:
        assert worker.describe(builds, settings).name == "builds"
        assert worker.describe(sleeps, settings).name == "sleeps"
        monkeypatch.setattr(loading, "_BUSY_FACTOR", 0.5)
        assert "stopped after 1 s: fix line 6" in worker.describe(loops, settings).message


def test_every_wrong_file_is_named_at_once_and_keep_going_sweeps_the_rest(
    sweep, case_file, tmp_path
):
    raises, large = case_file("raises", inputs="1 / 0"), case_file("large", "torch.ones(10**12)")
    targets = [raises, case_file("healthy"), large, tmp_path / "missing.py"]
    with pytest.raises(tk.UsageError) as raised:
        sweep(targets, "eager", "fp32")
    raised.match(r"^3 case files .*raises\.py cannot build .*ZeroDivisionError.*fix line 8")
    raised.match(r"large\.py needs .*no case file at .*missing\.py.*--keep-going")
    assert not (tmp_path / "runs.db").exists()
    df = sweep(targets, "eager", "fp32", keep_going=True)
    assert df["status"].tolist() == ["error", "ok", "error", "error"]
    assert "1 / 0" in df.loc[0, "traceback"]


def test_a_file_cannot_reach_the_sweeps_own_process(sweep, case_file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", ["opgauge", "sweep", "--unknown"])
    daemon = "subprocess.Popen(['sleep', '600'], start_new_session=True).pid"
    files = [
        case_file("asks", top="input('Size? ')"),
        case_file("parses", top="import argparse; argparse.ArgumentParser().parse_args()"),
        case_file("moves", top="os.chdir('/'); os.environ['SET_BY_A_FILE'] = '1'"),
        case_file("spawns", top=f"print({daemon}, file=open('daemons', 'a'), flush=True)"),
        case_file("forks", top="os.fork()"),
        case_file("looks", top="os.isatty(sys.stdin.fileno())"),
    ]
    df = sweep(files, "eager", "fp32", store="here.db")
    assert df["status"].tolist() == ["error", *["ok"] * 5]
    assert "typed input" in df.loc[0, "message"]
    assert len(tk.load("here.db")) == len(files)
    assert "SET_BY_A_FILE" not in os.environ
    daemons = (tmp_path / "daemons").read_text().split()
    assert daemons and not any(psutil.pid_exists(int(pid)) for pid in daemons)


def test_a_lone_file_is_loaded_once_and_what_it_prints_then_is_shown(sweep, case_file, capsys):
    file = case_file("lone", top="print('loading')", inputs="print('.' * 10**7)")
    df = sweep(file, "eager", "fp32", stress=True)
    assert len(df) == df["distribution"].nunique() > 1
    out, err = capsys.readouterr()
    assert (out, err.count("loading")) == ("", 1) and len(err) < 2**21


@pytest.mark.slow
@pytest.mark.parametrize("tool", ["explain", "repair"])
def test_a_tool_that_takes_one_case_gets_an_error(case_file, tool):
    with pytest.raises(WorkerFailed, match="SIGSEGV: fix line 6") as raised:
        getattr(tk, tool)(case_file("segfaults", init=SEGFAULT), "fp16")
    assert raised.value.status == "crash"


@pytest.mark.slow
def test_explain_runs_a_file_in_its_worker_only(case_file, tmp_path):
    file = case_file(
        "noted", top="print(os.getpid(), file=open(__file__ + '.pids', 'a'), flush=True)"
    )
    tk.explain(file, "fp16", store=tmp_path / "runs.db", progress=False)
    (pid,) = (tmp_path / "noted.py.pids").read_text().split()
    assert int(pid) != os.getpid()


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
