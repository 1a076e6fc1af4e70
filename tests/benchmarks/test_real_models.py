import json

import pytest

from benchmarks.models import unet
from benchmarks.real_models import Run, figures

WINNER = {"backend": "onnxruntime", "precision": "fp32"}
WINNER |= {"speedup": 2.1, "speedup_low": 2.0, "speedup_high": 2.16}


def test_each_figure_is_a_ratio_beside_its_target():
    sweep = Run(48, 1300, f"its rows\n{json.dumps(WINNER)}\n")
    runs = {"script": Run(40, 1000), "sweep": sweep, "default": Run(90, 1), "dynamic": Run(168, 1)}
    found = figures(runs)
    assert [figure.value for figure in found] == pytest.approx([1.2, 1.3, 0.08, 90, 3.5])
    assert [figure.target for figure in found] == [1.5, 1.25, 0.1, None, 3]
    assert ["MISSED" in str(figure) for figure in found] == [False, True, False, False, True]
    assert "8.0%  target 10.0% met" in str(found[2])


def test_the_unet_has_the_size_that_the_benchmark_states():
    assert sum(weight.numel() for weight in unet().model.parameters()) == 74_754
