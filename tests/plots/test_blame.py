import math

import pandas as pd
import pytest

from toolkit.base.errors import UsageError
from toolkit.plots.blame_figure import blame


def record(module, cause, **more):
    usual = {"error": 1e-3, "accumulated": 2e-3, "nonfinite": 0, "responsible": False}
    return {"module": module, "cause": cause, "event": "", "op": "", "source": ""} | usual | more


def causes(figure):
    return next(trace.x for trace in figure.data if trace.name.startswith("cause"))


def test_a_nonfinite_cause_lies_beyond_every_number_and_zero_below():
    figure = blame(pd.DataFrame([record("a", math.inf), record("b", 0.5), record("c", 0.0)]))
    ticks = dict(zip(figure.layout.xaxis.tickvals, figure.layout.xaxis.ticktext, strict=True))
    worst, middle, zero = causes(figure)
    assert (ticks[worst], middle, ticks[zero]) == ("NaN or Inf", 0.5, "0")
    assert zero < middle < worst < 10 ** figure.layout.xaxis.range[1]


def test_only_the_newest_trial_is_drawn_and_names_stay_text():
    trial = {
        "case": "net",
        "backend": "eager",
        "options": "",
        "precision": "fp16",
        "trial_key": "k",
    }
    rows = [record("old", 1.0, run_id="1"), record("<b>new", 0.25, run_id="2")]
    figure = blame(pd.DataFrame([row | trial for row in rows]))
    assert causes(figure) == (0.25,)
    assert figure.layout.yaxis.ticktext == ("&lt;b&gt;new",)


def test_another_table_is_refused():
    with pytest.raises(UsageError, match="result of explain"):
        blame(pd.DataFrame({"error": [1.0]}))
