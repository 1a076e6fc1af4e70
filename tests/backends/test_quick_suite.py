"""`make test-versions` runs this under the oldest and the newest torch."""

import pytest

import toolkit as tk
from toolkit.backends.registry import BUILT_IN

# Each other backend must give `ok`. A `fallback` is a failure here, since it hides a broken patch.
ALLOWED = {
    ("onnxruntime", "bf16"): {"ok", "unsupported"},
    ("tensorrt", "fp32"): {"ok", "built"},
    ("tensorrt", "bf16"): {"ok", "built"},
}


def is_expected(row):
    if row.backend == "fused" and row.status == "unsupported":
        return "nothing to fuse" in row.message
    return row.status in ALLOWED.get((row.backend, row.precision), {"ok"})


@pytest.mark.slow
@pytest.mark.parametrize("backend", BUILT_IN)
def test_the_quick_suite_passes(backend, tmp_path):
    df = tk.sweep("quick", backend, "fp32,bf16", store=tmp_path / "runs.db", timing_budget=0.01)
    if backend == "tensorrt" and set(df["status"]) == {"unavailable"}:
        pytest.skip(df["message"].iloc[0])
    failed = [row for row in df.itertuples() if not is_expected(row)]
    assert len(df)
    assert [(row.case, row.precision, row.status, row.message) for row in failed] == []
