"""`opgauge doctor` tries an engine where it can. Each test's `tensorrt` is a backend of its own."""

import os
import signal
from dataclasses import dataclass

import pytest

from toolkit.backends import Backend, Compiled, Probe, registry


@dataclass(frozen=True)
class Sound(Backend):
    name = "tensorrt"
    reload: bool = True

    def compile(self, program):
        return Compiled(program.module)


class Wrong(Sound):
    def compile(self, program):
        return Compiled(lambda x: program.module(x) * 1.01)


class Crashing(Sound):
    def compile(self, program):
        return Compiled(lambda x: os.kill(os.getpid(), signal.SIGSEGV))


class BuildsOnly(Sound):
    def probe(self, device):
        return Probe(builds_only="There is no GPU.")


@pytest.fixture
def doctor(opgauge, monkeypatch):
    def run(kind):
        monkeypatch.setitem(registry.BUILT_IN, "tensorrt", f"{__name__}:{kind.__name__}")
        done = opgauge("doctor")
        assert done.code == 0
        return " ".join(done.out.split())

    return run


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "words"),
    [
        (Sound, "cpu passed Its fp32 error is"),
        (Wrong, "cpu failed inaccurate: output has error 0.01"),
        (Crashing, "cpu failed crash: The worker died of SIGSEGV"),
    ],
)
def test_it_reports_how_the_engine_did_and_stores_nothing(doctor, kind, words):
    text = doctor(kind)
    assert f"A TensorRT engine against eager {words}" in text
    assert "store 0 rows" in text


def test_it_tries_no_engine_where_none_can_run_and_mentions_ray(doctor):
    text = doctor(BuildsOnly)
    assert "against eager" not in text
    assert "--ray ADDRESS" in text
