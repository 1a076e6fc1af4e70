"""Two hosts with one processor are ranked apart, and still compare."""

import pytest

import toolkit as tk
from tests.analysis.rows import frame, row
from toolkit.analysis.comparison_wording import summary
from toolkit.analysis.groups import complete, current
from toolkit.analysis.wording import conditions
from toolkit.plots.report import html_report


def on(host, minute=0, speedup=2.0, backend="a", **changes):
    return row(backend, speedup=speedup, host=host, minute=minute, baseline_ms=1.0, **changes)


def test_two_hosts_share_no_frontier_and_no_label():
    df = frame(on("alpha"), on("beta", 1, 3.0, "b"))
    assert list(tk.frontier(df)["host"]) == ["alpha", "beta"]
    assert tk.best(df).attrs["summary"] == "conv (host alpha): a fp32\nconv (host beta): b fp32"
    assert len(set(conditions(current(complete(df))))) == 2
    assert html_report(df).count("<section") == 2


def test_an_empty_host_joins_one_host_and_never_ties_two_together():
    old = on("", 0, 4.0, "old")
    assert tk.best(frame(old, on("alpha", 1))).attrs["summary"] == "conv: old fp32"
    assert list(tk.best(frame(on(""), on("alpha", 1)))["host"]) == ["alpha"]
    assert list(tk.best(frame(old, on("alpha", 1), on("beta", 2)))["host"]) == ["", "beta"]
    assert len(tk.best(frame(old, on("alpha", 1, machine="Other CPU")))) == 2


@pytest.mark.parametrize("hosts", [("", "alpha"), ("alpha", ""), ("job-1", "job-2")])
def test_speed_is_judged_between_hosts_with_one_processor(hosts):
    changes = tk.compare(frame(on(hosts[0])), frame(on(hosts[1], 1, 1.0)))
    assert list(changes["speed"]) == ["slower"]
    assert ("Host: job-1 -> job-2." in summary(changes)) == all(hosts)


def test_each_host_is_compared_with_itself_or_else_with_its_kind():
    old = [on("alpha", 0, 2.0), on("beta", 1, 4.0)]
    new = [on("beta", 2, 4.0), on("alpha", 3, 2.0), on("gamma", 4, 1.0)]
    changes = tk.compare(frame(*old), frame(*new))
    assert list(changes["host_old"]) == ["beta", "alpha", "beta"]
    assert list(changes["regression"]) == [False, False, True]


def test_repeats_pool_where_each_run_has_a_new_host():
    old, new = (frame(*(on(f"job-{n}", n) for n in range(at, at + 3))) for at in (0, 3))
    once = tk.compare(old, new[-1:])
    (pooled,) = tk.compare(old, new, repeats=3)["speed_ratio_low"]
    assert list(once["status_change"]) == ["same"] and pooled > once["speed_ratio_low"][0]
