from types import SimpleNamespace

import pytest

from tests.analysis.rows import write_store
from toolkit.cli import main


@pytest.fixture
def opgauge(capfd, monkeypatch, tmp_path):
    """Runs the command line in this process, with a default store of its own."""
    monkeypatch.setenv("OPGAUGE_HOME", str(tmp_path / "home"))
    monkeypatch.delenv("FORCE_COLOR", raising=False)

    def run(*arguments):
        code = main([str(argument) for argument in arguments])
        out, err = capfd.readouterr()
        return SimpleNamespace(code=code, out=out, err=err)

    return run


@pytest.fixture
def results(opgauge, tmp_path):
    """What `opgauge results` prints for these rows."""

    def run(rows, *options):
        done = opgauge("results", "--store", write_store(tmp_path / "s.db", *rows), *options)
        assert (done.code, done.err) == (0, "")
        return done.out

    return run
