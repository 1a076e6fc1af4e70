"""Pretrained models, downloaded from the Hugging Face hub."""

import pytest
import torch

import toolkit as tk
from benchmarks.repair import NAME, planted

pytestmark = pytest.mark.slow
transformers = pytest.importorskip("transformers")


@pytest.mark.parametrize(
    ("name", "kind"), [(NAME, "AutoModel"), ("distilbert/distilgpt2", "AutoModelForCausalLM")]
)
def test_the_three_rankings_disagree_and_a_healthy_model_has_no_event(name, kind, tmp_path):
    model = getattr(transformers, kind).from_pretrained(name)
    batch = transformers.AutoTokenizer.from_pretrained(name)("The quick brown fox jumps.")
    case = tk.Case(model, kwargs={"input_ids": torch.tensor([batch["input_ids"]])})
    df = tk.explain(case, "fp16", store=tmp_path / "s.db", progress=False).set_index("module")
    tops = [tuple(df[column].nlargest(3).index) for column in ("cause", "error", "accumulated")]
    assert len(set(tops)) == 3
    assert df["cause"].between(0, 1e-2).all()
    assert not df["event"].any()


def test_minilm_with_a_planted_overflow_keeps_just_the_modules_that_need_it(tmp_path):
    (case, needed), heard = planted(layer=2, sentences=2), []
    fixed = tk.repair(
        case, store=tmp_path / "s.db", timing_budget=0.1, progress=lambda *step: heard.append(step)
    )
    assert fixed.keep_fp32 == needed
    assert fixed.passes < 40
    assert len(heard) > fixed.passes
    assert [done for done, _, _ in heard] == sorted(done for done, _, _ in heard)
    assert fixed.rows["status"].tolist() == ["nonfinite", "ok"]
    with torch.no_grad():
        expected = case.model.double()(**case.kwargs).last_hidden_state
    fast = tk.inference(fixed.model, backend="onnxruntime", precision="fp16")
    assert (fast(**case.kwargs).last_hidden_state - expected).norm() < 1e-2 * expected.norm()
