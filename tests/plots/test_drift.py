import math

import pytest

import toolkit as tk
from tests.analysis.rows import frame, row, write_store


def trained(errors, **changes):
    steps = [
        {"step": step, "loss_error": error, "grad_error": 2 * error, "update_error": 3 * error}
        for step, error in enumerate(errors, start=1)
    ]
    return row(mode="train", details={"steps": steps}, **changes)


def drift_of(tmp_path, *rows):
    return tk.plots.drift(tk.load(write_store(tmp_path / "s.db", *rows), "steps"))


def lines(figure, name):
    return [list(trace.y) for trace in figure.data if trace.name == name]


def test_each_trial_has_a_line_for_loss_gradient_and_update(tmp_path):
    figure = drift_of(tmp_path, trained([1, 2]), trained([10, 20], precision="amp-bf16"))
    assert lines(figure, "eager fp32") == [[1, 2], [2, 4], [3, 6]]
    assert lines(figure, "eager amp-bf16") == [[10, 20], [20, 40], [30, 60]]


def test_only_the_newest_run_of_a_trial_is_drawn(tmp_path):
    figure = drift_of(tmp_path, trained([5, 5]), trained([1, 2], minute=1))
    assert lines(figure, "eager fp32") == [[1, 2], [2, 4], [3, 6]]


def test_zero_is_drawn_and_infinity_is_counted(tmp_path):
    figure = drift_of(tmp_path, trained([0, 1e-3, math.inf]))
    zero, middle, gap = lines(figure, "eager fp32")[0]
    assert (zero, middle, gap) == (figure.layout.yaxis.tickvals[0], 1e-3, None)
    assert figure.layout.yaxis.ticktext[0] == "0"
    assert figure.layout.annotations[-1].text == "3 of 9 errors not drawn: 3 not finite."


def test_a_store_without_training_gives_an_empty_figure(tmp_path):
    assert drift_of(tmp_path, row()).layout.annotations[0].text == "Nothing to draw."


def test_trials_instead_of_steps_are_refused_with_the_remedy():
    with pytest.raises(tk.UsageError, match=r'load\(store, "steps"\)'):
        tk.plots.drift(frame(row()))
