"""An edited case pairs with its earlier self, and only its newest version is shown."""

import json
import math

import pytest

import toolkit as tk
from tests.analysis.rows import frame, refused, row, scored, write_store
from toolkit.analysis.groups import complete, current, titles
from toolkit.analysis.parameters import swept
from toolkit.analysis.selection import Results
from toolkit.analysis.wording import when
from toolkit.cli import main
from toolkit.plots.report import html_report

NAN = {"status": "nonfinite", "error": math.inf}
WORK = {"tool": "sweep", "format_version": 3, "flops": 1e6, "bytes": 1e4, "baseline_ms": 1.0}


def file(text, minute, target="/a/m.py", size=4, make=row, **changes):
    """A trial of the case file that holds this text."""
    params = {"file": "m.py", "sha256": text, "inputs": {"x": [size]}}
    own = {"case": "m", "family": "file", "target": target, "params": json.dumps(params)}
    own |= {"backend": "inductor", "speedup": 2.0, "case_key": f"{text} {size}"}
    return make(minute=minute, **WORK | own | changes)


def case(weights, minute, name="Net", size=4, **changes):
    own = {"case": name, "family": "custom", "params": json.dumps({"inputs": {"x": [size]}})}
    return row(minute=minute, **WORK | own | {"case_key": f"{weights} {size}"} | changes)


def outcomes(old, new, **options):
    changes = tk.compare(frame(*old), frame(*new), **options)
    return sorted(zip(changes["status_change"], changes["edited"], strict=True))


def change(old, new):
    (only,) = tk.compare(frame(old), frame(new)).to_dict("records")
    return only


def shown(*rows):
    return sorted(set(current(complete(frame(*rows)))["case_key"]))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (file("a", 0), file("b", 1, **NAN)),
        (file("a", 0), file("b", 1, size=8, **NAN)),
        (file("a", 0), file("a", 1, case_key="other data", **NAN)),
        (file("a", 0), file("b", 1, "/a/x/../m.py", **NAN)),
        (file("a", 0, case="m #2"), file("b", 1, **NAN)),
        (file("a", 0), file("b", 1, params="{}", status="error", stage="setup", error=None)),
        (file("a", 0, host="one"), file("b", 1, host="two", **NAN)),
        (file("a", 0), file("b", 1, machine="Other CPU", **NAN)),
        (case("a", 0), case("b", 1, **NAN)),
        (case("a", 0), case("b", 1, size=8, **NAN)),
    ],
)
def test_an_edit_that_breaks_a_trial_is_a_regression(old, new):
    found = change(old, new)
    assert (found["edited"], found["regression"], found["by_description"]) == (True, True, False)
    assert (found["trial_key_old"], found["trial_key_new"]) == (old["trial_key"], new["trial_key"])


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (file("a", 0), file("b", 1, "/b/m.py")),
        (file("a", 0, "", tool=""), file("b", 1, "", tool="")),
        (file("a", 0), file("a", 1, "/a/m.py:data=/a/other.npz", case_key="other")),
        (file("a", 0), file("a", 1, seed=1, case_key="other")),
        (case("a", 0), case("b", 1, "Other")),
        (case("a", 0, repaired=True), case("b", 1, repaired=True)),
        (case("a", 0, tool="scan"), case("b", 1, tool="scan")),
        (case("a", 0, params='{"steps": 2}'), case("b", 1, params='{"steps": 5}')),
    ],
)
def test_other_cases_are_neither_paired_nor_hidden(old, new):
    assert outcomes([old], [new]) == [("added", False), ("missing", False)]
    assert len(shown(old, new)) == 2


def test_each_side_is_its_newest_version():
    good, bad, mended = file("a", 0), file("b", 1, **NAN), file("c", 2)
    assert outcomes([good], [good, bad]) == [("worse", True)]
    assert outcomes([good], [bad, mended]) == [("same", True)]
    assert outcomes([bad, mended], [file("b", 3, **NAN)]) == [("worse", True)]
    first = case("a", 0)
    assert outcomes([first], [first, case("b", 1, **NAN)]) == [("worse", True)]


def test_namesakes_pair_by_key_first_and_never_by_guess():
    old = [case("a", 0), case("b", 1)]
    assert outcomes(old, [case("a", 2, **NAN), case("b", 3)]) == [("same", False), ("worse", False)]
    old = [case("a", 0), case("b", 0, "Net #2", size=8)]
    assert outcomes(old, [case("c", 1, size=8)]) == [("missing", False), ("same", True)]
    sizes = [case("a", 0), case("a", 1, size=8)]
    assert not any(edited for _, edited in outcomes(sizes, [case("b", 2, size=16)]))
    assert outcomes(sizes[:1], [case("a", 2), sizes[1]]) == [("added", False), ("same", False)]


@pytest.mark.parametrize(
    ("edit", "speed"),
    [({}, "slower"), ({"flops": 2e6}, "undecided"), ({"size": 8}, "undecided")],
)
def test_speed_is_judged_only_if_the_edit_kept_the_work(edit, speed):
    found = change(file("a", 0), file("b", 1, speedup=1.0, **edit))
    assert (found["speed"], found["regression"]) == (speed, speed == "slower")
    assert math.isnan(found["speed_ratio"]) == (speed == "undecided")


@pytest.mark.parametrize(
    ("edit", "accuracy"),
    [
        ({"error": 1.5e-6}, "same"),
        ({"error": 4e-6, "floor": 4e-6}, "undecided"),
        ({"error": 4e-6, "excess": 4.0}, "worse"),
        ({"error": 1e-4, "floor": 1e-4}, "worse"),
        ({"error": 1e-4, "floor": 1e-4, "size": 4096}, "undecided"),
    ],
)
def test_an_edit_may_add_some_rounding_but_no_fault(edit, accuracy):
    usual = {"error": 1e-6, "floor": 1e-6, "excess": 1.0}
    found = change(file("a", 0, **usual), file("b", 1, **usual | edit))
    assert (found["accuracy"], found["regression"]) == (accuracy, accuracy == "worse")


@pytest.mark.parametrize(
    ("edit", "verdict"),
    [
        ({"data_key": "d", "score": 0.5}, "worse"),
        ({"data_key": "e", "score": 0.5}, "undecided"),
        ({"data_key": "e", "drop": 0.3}, "worse"),
    ],
)
def test_scores_on_edited_data_are_not_compared_but_drops_are(edit, verdict):
    found = change(file("a", 0, make=scored, data_key="d"), file("b", 1, make=scored, **edit))
    assert found["score_change"] == verdict


def test_the_newest_version_is_ranked_even_if_it_fails_or_lacks_a_trial():
    rows = [file("a", 0), file("a", 0, backend="fast", speedup=9.0), file("b", 1)]
    for choose in (tk.best, tk.frontier):
        assert list(choose(frame(*rows))["case_key"]) == ["b 4"]
    assert tk.best(frame(*rows, file("c", 2, **NAN))).empty


def test_what_outdates_a_version():
    stressed = file("a", 0, "/a/m.py@uniform", distribution="uniform", case_key="u")
    assert shown(file("a", 0, threads=4), stressed, file("b", 1)) == ["b 4"]
    assert shown(file("a", 0), file("b", 1), file("a", 2)) == ["a 4"]
    assert shown(file("a", 0), file("b", 1, run_id="run0")) == ["b 4"]
    assert shown(case("a", 0), case("b", 1, run_id="run0")) == ["b 4"]
    assert shown(file("a", 0), file("b", 1), file("a", 2, tool="explain")) == ["b 4"]


def test_what_does_not_outdate_a_version():
    tuned = [file(text, n, tool="tune", run_id="t") for n, text in enumerate("ab")]
    for rows in (
        tuned,
        [file("a", 0), file("b", 1, tool="explain")],
        [file("a", 0, machine="GPU"), file("b", 1)],
        [file("a", 0), file("a", 1, "/copy/m.py"), file("b", 2, "/copy/m.py")],
        [case("a", 0), case("a", 1, size=8)],
        [case("a", 0), case("b", 0, "Net #2"), case("b", 1)],
    ):
        assert len(shown(*rows)) == 2


def test_a_version_has_one_name_on_the_dashboard_in_the_report_and_in_figures():
    old, new = file("a", 0), file("b", 1)
    names = [f"m (version of {when(time)})" for time in frame(old, new)["created_at"]]
    for df in (frame(old, new), frame(new, old)):
        results = Results(complete(df), newest_run_first=True)
        for filters, name in (({"run_id": ["run0"]}, names[0]), ({}, names[1])):
            selection = results.select(filters)
            assert list(selection.of(selection.groups)["case_title"]) == [name]
        for text in (html_report(df), tk.plots.tradeoff(df).to_json()):
            assert names[1] in text and names[0] not in text


def test_files_with_one_name_are_told_apart_by_their_folders():
    rows = current(complete(frame(file("a", 0, "/w/a/m.py"), file("b", 1, "/w/ab/m.py"))))
    assert list(titles(rows).values()) == ["m (a/m.py)", "m (ab/m.py)"]


def test_scaling_joins_the_newest_version_of_each_size():
    rows = [case(w, n, f"mlp-{size}", size) for n, w in enumerate("ab") for size in (4, 8)]
    cases = Results(complete(frame(*rows)), newest_run_first=True).select({}).cases
    (series,) = swept(cases)["inputs"]
    assert set(cases.loc[cases["group"].isin(series.values), "case_key"]) == {"b 4", "b 8"}


@pytest.mark.parametrize("run", ["run0", "later"])
def test_the_check_finds_the_earlier_version_even_in_a_resumed_run(tmp_path, capfd, run):
    rows = [file("a", 0), refused("x", minute=1), file("b", 2, run_id=run, **NAN)]
    store = write_store(tmp_path / "runs.db", *(own | {"params": {}} for own in rows))
    assert main(["compare", "--store", str(store), "--check"]) == 1
    printed = capfd.readouterr()
    assert "m (edited)" in printed.out and "ok -> nonfinite" in printed.out
    assert "with itself" not in printed.err
