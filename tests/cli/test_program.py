import os
import socket
from pathlib import Path

import pytest

import toolkit as tk
from tests.analysis.rows import ROOT
from toolkit.backends.registry import BUILT_IN
from toolkit.cli.dashboard import find_script

PLUG_INS = """
from toolkit.backends import Backend, Compiled, Probe

print("noise from a plug-in")

class Mine(Backend):
    name = "mine"

    def probe(self, device):
        return Probe("mine [1.0]", "It needs a licence: get one.")

    def compile(self, program):
        return Compiled(program.module)
"""


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("sweep conv3 -b eager", "did you mean 'conv3d'"),
        ("sweep quick -b eagre", "did you mean 'eager'"),
        ("sweep quick -b ,", "No backend was given"),
        ("sweep quick -b eager -p fp61", "Unknown precision"),
        ("sweep conv3d:stride=0 -b eager", "stride"),
        ("sweep missing.py -b eager", "no case file"),
        ("sweep empty.py -b eager", "has no `Model`"),
        ("sweep quick --mode fast", "Unknown mode"),
        ("sweep quick --timeout 0", "timeout must be"),
        ("sweep quick --threads many", "--threads"),
        ("sweep quick --format xml", "--format"),
        ("sweep", "TARGET"),
        ("swep", "swep"),
        ("results --store missing.db", "no store"),
        ("results --store empty.py", "is not a store"),
        ("results --table step", "did you mean 'steps'"),
        ("results --run first", "no run 'first'"),
        ("app --store empty.py", "is not a store"),
        ("app --port 70000", "--port"),
    ],
)
def test_a_wrong_call_is_one_line_and_exit_2(opgauge, tmp_path, monkeypatch, arguments, complaint):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "execve", lambda *_: pytest.fail("the dashboard started"))
    Path("empty.py").write_text("# This file holds no model and is no database.\n" * 9)
    done = opgauge(*arguments.split())
    assert (done.code, done.out) == (2, "")
    (line,) = done.err.splitlines()
    assert complaint in line


def test_version_and_help(opgauge):
    assert opgauge("--version").out == f"opgauge {tk.__version__}\n"
    done = opgauge()
    assert done.code == 0
    assert all(f"  {name} " in done.out for name in ("sweep", "results", "app", "doctor"))


def test_doctor_lists_devices_backends_plug_ins_and_files(opgauge, tmp_path, monkeypatch):
    (tmp_path / "doctor_plug_ins.py").write_text(PLUG_INS)
    (info := tmp_path / "mine-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: mine\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(
        "[opgauge.backends]\nmine = doctor_plug_ins:Mine\nstale = doctor_plug_ins:Gone\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    done = opgauge("doctor")
    text = " ".join(done.out.split())
    assert done.code == 0
    assert all(f"\n  {name} " in done.out for name in ["cpu", *BUILT_IN])
    assert "cuda" in text
    assert "eager ready torch 2." in text
    assert "mine missing mine [1.0]. It needs a licence: get one." in text
    assert "stale broken The backend 'stale' does not load" in text
    assert str(tmp_path / "home" / "runs.db") in "".join(done.out.split())
    assert "noise" not in text


def test_app_starts_streamlit_privately_on_the_store(opgauge, tmp_path, monkeypatch):
    commands = []
    monkeypatch.setattr(os, "execve", lambda program, command, env: commands.append(command))
    monkeypatch.chdir(tmp_path)
    assert opgauge("app", "--store", "new.db").code == 0
    (command,) = commands
    assert str(ROOT / "app" / "streamlit_app.py") in command
    assert {"--server.address=localhost", "--browser.gatherUsageStats=false"} <= set(command)
    assert command[-1] == f"--store={tmp_path / 'new.db'}"


def test_app_refuses_a_port_in_use(opgauge, monkeypatch):
    monkeypatch.setattr(os, "execve", lambda *_: pytest.fail("the dashboard started"))
    with socket.create_server(("localhost", 0)) as taken:
        done = opgauge("app", "--port", taken.getsockname()[1])
    assert done.code == 2
    assert "Cannot listen on localhost" in done.err


def test_app_prefers_the_wheels_folder_to_another_packages(tmp_path):
    with pytest.raises(tk.UsageError, match="install opgauge again"):
        find_script(tmp_path)
    for folder in ("app", "opgauge_app"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "streamlit_app.py").touch()
    assert find_script(tmp_path).parent.name == "opgauge_app"
