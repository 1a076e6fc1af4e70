import functools
import math

import pytest

import toolkit as tk
from tests.analysis.rows import row, write_store
from toolkit.analysis.diagnosis import Explanations
from toolkit.analysis.groups import complete
from toolkit.analysis.wording import records
from toolkit.cli import main

NAN = {"status": "nonfinite", "error": math.inf}
WRONG = {"status": "inaccurate", "error": 0.5}
OVERFLOW = {"event": "overflow", "op": "exp", "source": "net.py:3: y = x < exp(x)"}


def explained(minute, first=OVERFLOW, **changes):
    blame = [{"module": "gate", "type": "Gate", "responsible": True} | first, {"module": "head"}]
    return row(speedup=None, minute=minute, tool="explain", details={"blame": blame}, **changes)


def diagnosis(tmp_path, trial, *others):
    store = write_store(tmp_path / "runs.db", trial, *others)
    return Explanations.read(functools.partial(tk.load, store)).of(
        records(complete(tk.load(store)))[0]
    )


@pytest.mark.parametrize(
    ("trial", "explanation", "applies"),
    [
        (NAN, explained(9, **NAN), True),
        (WRONG, explained(1, **WRONG), True),
        (NAN, explained(1), False),
        (NAN, explained(9), False),
        ({}, explained(1, **NAN), False),
        (NAN, explained(1, **NAN), False),
        (WRONG, explained(1, status="inaccurate", error=0.05), False),
        (NAN | {"mode": "backward"}, explained(9, **NAN), False),
    ],
)
def test_a_row_gets_only_an_explanation_of_its_own_result(tmp_path, trial, explanation, applies):
    assert bool(diagnosis(tmp_path, row(minute=5, **trial), explanation)) is applies


@pytest.mark.parametrize(
    ("first", "headline", "source"),
    [
        (OVERFLOW, "An overflow starts in gate (Gate), at exp.", OVERFLOW["source"]),
        (
            OVERFLOW | {"status": "crash"},
            "The fault is in gate (Gate): compiled alone, its status is crash.",
            "",
        ),
        ({}, "Most of the error comes from gate (Gate).", ""),
        ({"responsible": False}, "No module causes any error.", ""),
    ],
)
def test_the_headline_names_the_module_and_its_line(tmp_path, first, headline, source):
    found = diagnosis(tmp_path, row(), explained(1, first))
    assert (found.headline, found.source) == (headline, source)


def test_an_exported_report_has_the_diagnosis_as_text(tmp_path):
    store = write_store(tmp_path / "runs.db", row(**NAN), explained(1, **NAN))
    assert main(["export", str(report := tmp_path / "r.html"), "--store", str(store)]) == 0
    assert "An overflow starts in gate" in report.read_text()
    assert "net.py:3: y = x &lt; exp(x)" in report.read_text()
