"""Pretrained models, downloaded from the Hugging Face hub."""

import pytest
import torch

import toolkit as tk

pytestmark = pytest.mark.slow
transformers = pytest.importorskip("transformers")

TEXTS = ["The quick brown fox jumps over the lazy dog.", "Hello there"]
BACKENDS = ["eager", "inductor", "onnxruntime"]


def tokenised(name, **options):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, **options)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return tokenizer(TEXTS, padding=True, return_tensors="pt")


def sweep_without_alarm(case, tmp_path, backends=BACKENDS):
    before = {name: tensor.clone() for name, tensor in case.model.state_dict().items()}
    rows = [
        tk.sweep(
            case, chosen, precision, store=tmp_path / "runs.db", timing_budget=0.1, timeout=900
        )
        for chosen, precision in ((backends, "fp32"), ("eager", "bf16"))
    ]
    for df in rows:
        assert set(df["status"]) == {"ok"}, df["message"].tolist()
    assert not rows[0]["weak_check"].any()
    torch.testing.assert_close(case.model.state_dict(), before, rtol=0, atol=0)
    return rows[0]


def test_minilm_on_tokenised_text(tmp_path):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    case = tk.Case(transformers.AutoModel.from_pretrained(name), kwargs=tokenised(name))
    df = sweep_without_alarm(case, tmp_path, [*BACKENDS, "fused"]).set_index("backend")
    assert "fused_fc_add_layer_norm x12" in df.loc["fused", "kernels"]
    assert df["top1_agreement"].isna().all()


def test_distilgpt2_with_left_padding_tied_weights_and_a_cache(tmp_path):
    name = "distilbert/distilgpt2"
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    case = tk.Case(model, kwargs=tokenised(name, padding_side="left"))
    assert (sweep_without_alarm(case, tmp_path)["top1_agreement"] == 1).all()
    tensors = tk.load(tmp_path / "runs.db", "outputs")["tensor"]
    assert tensors.str.contains("layers").any()


def test_t5_whose_norm_casts_to_float32(tmp_path):
    name = "google-t5/t5-small"
    batch = tokenised(name)
    inputs = {**batch, "decoder_input_ids": batch["input_ids"][:, :5]}
    case = tk.Case(transformers.AutoModelForSeq2SeqLM.from_pretrained(name), kwargs=inputs)
    assert (sweep_without_alarm(case, tmp_path)["error"] < 1e-5).all()
