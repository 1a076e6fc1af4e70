"""Lets the tests' sweeps share a supervisor, whose import of torch is most of a small sweep's time.

Each sweep still gets freshly forked workers.
"""

import os
import shutil
import threading

from toolkit.runner.processes import Supervisor

# A supervisor reads the others when it imports torch, so it is shared only while they are equal.
_READ_BY_WORKERS = ("PYTEST_CURRENT_TEST", "OPGAUGE_HOME")

_idle = []


def _environment():
    return {name: value for name, value in os.environ.items() if name not in _READ_BY_WORKERS}


class SharedSupervisor(Supervisor):
    def __init__(self, modules):
        super().__init__(modules)
        self.environment, self._child = _environment(), None
        self._receiving = threading.RLock()

    def fork(self, *arguments):
        child = self._child = super().fork(*arguments)
        receive = child.receive

        def receive_alone(seconds):
            with self._receiving:
                return receive(seconds)

        child.receive = receive_alone
        return child

    def close(self):
        if self in _idle:
            return
        # Another thread may be waiting for the child, and two must not read its connections.
        if self.popen.poll() is not None or not self._receiving.acquire(blocking=False):
            super().close()
            return
        try:
            if self._child:
                self._child.kill()
        finally:
            self._receiving.release()
        shutil.rmtree(self.folder, ignore_errors=True)
        close_idle()
        _idle.append(self)


def shared_supervisor(modules=()):
    if not modules:  # It starts at once.
        return Supervisor()
    if _idle and _idle[0].environment == _environment() and _idle[0].popen.poll() is None:
        supervisor = _idle.pop()
        supervisor.folder.mkdir()
        return supervisor
    return SharedSupervisor(modules)


def close_idle():
    while _idle:
        Supervisor.close(_idle.pop())
