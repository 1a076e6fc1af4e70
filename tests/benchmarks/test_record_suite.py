import sys

import pytest

import toolkit as tk
from benchmarks import record_suite
from tests.analysis.rows import row, write_store


@pytest.fixture
def record(monkeypatch, tmp_path):
    """Each sweep stores a row of the next status, and is interrupted if there is none."""

    def run(*statuses):
        waiting = list(statuses)

        def sweep(*args, store, **options):
            if not waiting:
                raise KeyboardInterrupt
            made = row(f"backend{len(waiting)}", status=waiting.pop(0), machine="Some CPU")
            return tk.load(write_store(store, made)).tail(1)

        monkeypatch.setattr(tk, "sweep", sweep)
        monkeypatch.setattr(sys, "argv", ["record", "--suite", "quick", "--folder", str(tmp_path)])
        return record_suite.main(), {file.name: len(tk.load(file)) for file in tmp_path.iterdir()}

    return run


def test_an_interrupted_run_keeps_its_rows_beside_a_whole_one(record):
    whole, part = "quick-some-cpu.parquet", "quick-some-cpu.partial.parquet"
    assert record() == (130, {})
    assert record("ok") == (130, {part: 1})
    assert record("ok", "inaccurate", "ok", "ok") == (0, {whole: 4})
    assert record("ok", "ok") == (130, {whole: 4, part: 2})


def test_a_broken_trial_is_recorded_and_fails_the_run(record):
    assert record("ok", "crash", "ok", "ok") == (1, {"quick-some-cpu.parquet": 4})
