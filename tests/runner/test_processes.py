import contextlib
import os
import sys
import time

import psutil
import pytest

from tests.jobs.waiting import living, until
from toolkit.runner.processes import Ended, Supervisor


def chatter(channel):
    for _ in range(500):
        print("x" * 100_000)
    print("last words")
    os._exit(3)


def idle(channel):
    channel.send(os.getpid())
    time.sleep(600)


@pytest.fixture
def supervisor():
    with contextlib.closing(Supervisor()) as started:
        yield started


def fork(supervisor, function):
    return supervisor.fork(f"tests.runner.test_processes:{function.__name__}", sys.path, {})


def test_only_the_tail_of_the_output_is_kept(supervisor):
    process = fork(supervisor, chatter)
    with pytest.raises(Ended) as ended:
        process.receive(120)
    assert (ended.value.status, process.output[-1]) == (3, "last words")
    assert sum(map(len, process.output)) < 100_000
    assert not list(supervisor.folder.iterdir())


def test_a_killed_child_is_replaced_by_the_same_supervisor(supervisor):
    first = fork(supervisor, idle)
    pid = first.receive(120)
    first.kill()
    assert not psutil.pid_exists(pid)
    assert psutil.Process(fork(supervisor, idle).receive(120)).ppid() == supervisor.popen.pid


def test_a_child_does_not_outlive_a_killed_supervisor(supervisor):
    process = fork(supervisor, idle)
    pid = process.receive(120)
    supervisor.popen.kill()
    with pytest.raises(Ended):
        process.receive(120)
    until(lambda: not living([pid]))
