"""The whole `core` suite, through workers."""

import pytest

import toolkit as tk

pytestmark = pytest.mark.slow


def test_every_fp32_row_is_ok_or_built(tmp_path):
    backends = ["eager", "inductor", "onnxruntime", "tensorrt"]
    df = tk.sweep(
        "core",
        backends,
        "fp32",
        device="cpu",
        store=tmp_path / "runs.db",
        timing_budget=0.05,
        rtol=1e-5,
        atol=1e-5,
    )
    assert df["family"].nunique() == 5
    expected = ["built" if backend == "tensorrt" else "ok" for backend in df["backend"]]
    assert df["status"].tolist() == expected, df["message"].unique()
    ran = df[df["status"] == "ok"]
    assert ran.loc[ran["family"].isin(["conv3d", "softmax_linear"]), "within_tolerance"].all()
    assert set(df.loc[df["weak_check"], "case"]) == {
        "softmax_linear/h1024",
        "softmax_linear/h1024-list",
    }
    assert (ran["compiles"] <= 2).all()


@pytest.mark.parametrize(
    ("family", "mode", "precisions"),
    [
        ("instance_norm", "backward", "fp32,fp16,bf16"),
        ("conv_norm_pool", "train", "fp32,amp-bf16,o2-fp16"),
    ],
)
def test_gradients_and_training_are_ok_eagerly_and_compiled(tmp_path, family, mode, precisions):
    store = tmp_path / "runs.db"
    df = tk.sweep(family, "eager,inductor", precisions, mode=mode, store=store, timing_budget=0.05)
    assert set(df["status"]) == {"ok"}, df["message"].unique()
