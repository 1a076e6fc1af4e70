import pytest

import toolkit as tk


@pytest.fixture
def sweep(tmp_path):
    settings = {"store": tmp_path / "runs.db", "timing_budget": 0.01, "device": "cpu"}
    settings["progress"] = False
    return lambda *args, **kwargs: tk.sweep(*args, **settings | kwargs)
