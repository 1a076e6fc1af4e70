import os
import signal
import subprocess
import sys
import textwrap

import psutil
import pytest

from tests.analysis.rows import ROOT
from tests.jobs.waiting import living, until
from toolkit.base.errors import UsageError
from toolkit.jobs.job import Job, Slot

# Starts a child and an orphaned daemon, each in a session of its own, and reports all three pids.
SPAWNER = """
import os, signal, subprocess, sys, time
from pathlib import Path

sleeper = [sys.executable, "-S", "-c", "import time; time.sleep(300)"]
child = subprocess.Popen(sleeper, start_new_session=True)
popen = f"Popen({sleeper}, stdout=DEVNULL, start_new_session=True)"
starter = f"from subprocess import *; print({popen}.pid)"
daemon = int(subprocess.check_output([sys.executable, "-S", "-c", starter]))
if "deaf" in arguments:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
pids = Path(__file__).with_name("pids.part")
pids.write_text(f"{os.getpid()} {child.pid} {daemon}")
pids.rename(pids.with_suffix(""))
if "leave" not in arguments:
    time.sleep(300)
"""
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux lets orphans be adopted")


@pytest.fixture
def module(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)

    def write(code):
        body = textwrap.indent(textwrap.dedent(code), "    ")
        (tmp_path / "work.py").write_text(f"def run(report, *arguments):\n{body}")
        return "work:run"

    return write


def spawned(folder):
    until((folder / "pids").exists)
    return [int(pid) for pid in (folder / "pids").read_text().split()]


def test_progress_and_the_result_come_through_and_prints_are_not_taken_for_them(module):
    code = """
        for step in range(4):
            report(step, 4, "caf\xe9")
        print("1/3 loading")
        return arguments, "x" * 200_000
    """
    job = Job(module(code), "$(echo) ; 'two words'")
    assert job.wait(120) == "finished"
    assert (job.progress.done, job.progress.total, job.progress.label) == (3, 4, "caf\xe9")
    assert job.progress.seconds_left is not None
    assert job.log == ["1/3 loading"]
    assert job.result == (("$(echo) ; 'two words'",), "x" * 200_000)


@pytest.mark.parametrize(
    ("code", "state", "problem"),
    [
        ("import toolkit; raise toolkit.UsageError('Name a case.')", "refused", "a case."),
        ("raise RuntimeError('boom')", "died", "exited with status 1"),
        ("import os; os.kill(os.getpid(), 9)", "died", "SIGKILL. That usually means"),
    ],
)
def test_a_failure_says_what_happened(module, code, state, problem):
    job = Job(module(code))
    assert job.wait(120) == state
    assert problem in job.problem


@on_linux
@pytest.mark.parametrize("manner", ["willing", "deaf"])
def test_cancelling_leaves_no_process(module, tmp_path, manner):
    job = Job(module(SPAWNER), manner)
    pids = spawned(tmp_path)
    assert living(pids) == pids
    job.cancel()
    assert job.wait(120) == "cancelled"
    assert not living(pids)
    assert ("KeyboardInterrupt" in job.log) == (manner == "willing")


@on_linux
def test_a_finished_job_leaves_no_process(module, tmp_path):
    assert Job(module(SPAWNER), "leave").wait(120) == "finished"
    assert not living(spawned(tmp_path))


@on_linux
def test_nothing_outlives_a_killed_server(module, tmp_path):
    code = f"import sys; sys.path.append({str(tmp_path)!r}); from toolkit.jobs.job import Job; "
    code += f"Job({module(SPAWNER)!r}).wait()"
    server = subprocess.Popen([sys.executable, "-c", code], cwd=ROOT, start_new_session=True)
    try:
        pids = spawned(tmp_path) + [child.pid for child in psutil.Process(server.pid).children()]
        assert len(living(pids)) == 4
    finally:
        os.killpg(server.pid, signal.SIGKILL)
        server.wait()
    until(lambda: not living(pids))


def test_an_interrupted_job_still_gives_its_result(module):
    code = """
        import time
        try:
            report(1, 2, "searching")
            time.sleep(300)
        except KeyboardInterrupt:
            return "best so far"
    """
    job = Job(module(code))
    until(lambda: job.progress.done)
    job.interrupt()
    assert (job.wait(120), job.result) == ("finished", "best so far")


def test_a_slot_runs_one_job_at_a_time(module):
    slot, name = Slot("sweep"), module("import time; time.sleep(300)")
    first = slot.start(lambda: Job(name))
    with pytest.raises(UsageError, match="Another sweep is running"):
        slot.start(lambda: Job(name))
    first.cancel()
    assert first.wait(120) == "cancelled"
    assert slot.start(lambda: Job(module("pass"))).wait(120) == "finished"
