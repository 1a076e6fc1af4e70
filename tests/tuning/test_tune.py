import json
import os
import signal
import threading

import pytest
import torch

import toolkit as tk
from tests.tuning.models import Classifier, Waiting, classifier_case
from toolkit.cli import main
from toolkit.runner.messages import WorkerFailed
from toolkit.tuning.split import split_data

CASE_FILE = """
import torch
from tests.tuning.models import Classifier as Model

def get_inputs():
    return [torch.randn(16, 16)]

def get_data():
    return [torch.randn(size, 16) for size in (16, 16, 5, 16, 9, 16, 16, 16)]
"""


@pytest.fixture
def tune(tmp_path):
    def run(case, budget=0.01, **options):
        usual = {"precisions": "fp32", "progress": False, "timing_budget": 0.2}
        return tk.tune(case, budget, store=tmp_path / "runs.db", **usual | options)

    return run


def options(rows):
    return [json.loads(text) for text in rows["options"]]


def test_it_keeps_the_fragile_layer_in_fp32_and_the_bundle_is_what_was_confirmed(tune, tmp_path):
    case = classifier_case(spike=3000.0, sizes=(16, 16, 7, 16, 16, 3, 16, 16, 16, 16, 16, 21))
    before = {name: tensor.clone() for name, tensor in case.model.state_dict().items()}
    tuned = tune(case, 0.1, backends="onnxruntime", precisions="int8")

    assert tuned.met and tuned.row["score_drop"] <= 0.1, tuned
    assert "2 of 3 layers in int8" in tuned.row["kernels"] and "fragile" in tuned.message, tuned
    whole = tuned.rows[~tuned.rows["repaired"] & (tuned.rows["precision"] == "int8")]
    assert whole["score_drop"].min() > 0.1
    assert set(tuned.rows["tool"]) == {"tune"}

    fast = tk.load_bundle(tuned.save(tmp_path / "bundle"))
    batches, agreeing = list(case.data), []
    for batch in batches:
        assert torch.equal(fast(batch)["logits"], tuned.model(batch)["logits"])
    for some in split_data(case, 128).held_out:
        found, exact = (model(batches[some.place])["logits"] for model in (fast, case.model))
        agreeing += (found.argmax(1) == exact.argmax(1)).tolist()
    assert tuned.row["examples"] == len(agreeing)
    assert tuned.row["score"] == pytest.approx(sum(agreeing) / len(agreeing))
    assert "forward" not in vars(case.model)
    assert all(torch.equal(before[name], t) for name, t in case.model.state_dict().items())

    again = tune(case, 0.1, backends="onnxruntime", precisions="int8")
    reused = again.rows["run_id"] == tuned.row["run_id"]
    assert reused.tolist() == [True] * (len(tuned.rows) - 1) + [False]


def test_a_choice_that_was_lucky_on_the_search_data_is_refuted_and_a_crash_costs_one_row(tune):
    case = classifier_case()
    batches = list(case.data)
    unseen = tuple(batches[some.place][0, 0].item() for some in split_data(case, 999).held_out)
    tuned = tune(
        case, backends=[Waiting(crashes=True), Waiting(wrong_from=unseen), Waiting(ms=1.5)]
    )

    assert tuned.rows["status"].tolist() == ["ok", "crash", "ok", "ok", "ok", "ok"]
    assert tuned.rows["score_drop"].tolist()[2:] == [0, 0, 1, 0]
    assert tuned.met and json.loads(tuned.row["options"]) == {"ms": 1.5}
    assert "passed the search but not the confirmation" in tuned.message
    assert "about 390 held-out examples would settle it" in tuned.message
    assert "tk.inference(model, backend='waiting:ms=1.5', precision='fp32')" in tuned.message
    assert torch.equal(tuned.model(batches[1])["logits"], case.model(batches[1])["logits"])
    with pytest.raises(tk.UsageError, match="cannot be bundled"):
        tuned.save("bundle")
    assert "Ruled out: waiting:crashes=true fp32 (crash)." in tuned.message


def test_finalists_are_timed_against_each_other(tune, monkeypatch):
    monkeypatch.setattr("toolkit.tuning.policy._WITHIN_REACH", 1e6)  # However noisy the machine.
    tuned = tune(classifier_case(), backends=[Waiting(ms=1), Waiting(ms=0.9)])
    assert "Timed afresh against " in tuned.message
    assert len(tuned.rows) == 4


def test_it_says_when_nothing_beats_eager_and_when_nothing_meets_the_budget(tune):
    case = tk.Case(Classifier().eval(), torch.randn(8, 16))
    tuned = tune(case, backends=Waiting(ms=20))
    assert tuned.met and tuned.row["backend"] == "eager"
    assert tuned.message.startswith("Nothing beats eager fp32 within the budget of 0.01 on error")

    strict = tune(case, 1e-12, backends=Waiting(ms=20))
    assert not strict.met and strict.row["error"] > 1e-12
    assert strict.message.startswith("Nothing meets the budget")


def test_ctrl_c_gives_the_best_so_far_confirmed(tune, request):
    # A test run in the background inherits an ignored SIGINT.
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, handler))

    def press(done, total, label):
        if "compile_s" in label:
            main_thread = threading.main_thread().ident
            threading.Timer(0.5, signal.pthread_kill, (main_thread, signal.SIGINT)).start()

    backends = [Waiting(ms=1), Waiting(compile_s=200)]
    tuned = tune(classifier_case(), backends=backends, progress=press)
    assert tuned.met and options(tuned.rows) == [{}, {"ms": 1}, {"ms": 1}]
    assert "Ctrl-C ended the run, with 1 candidate or more untried" in tuned.message


def test_a_choice_whose_confirmation_was_interrupted_is_not_called_met(tune):
    def press(done, total, label):
        if label.startswith("confirming"):
            raise KeyboardInterrupt

    tuned = tune(classifier_case(), backends=Waiting(ms=1), progress=press)
    assert not tuned.met and tuned.row["backend"] == "waiting"
    assert tuned.message.startswith("Not confirmed")


def test_the_time_limit_stops_a_running_candidate_and_leaves_no_row_of_it(tune, monkeypatch):
    late = []
    monkeypatch.setattr("toolkit.tuning.clock.Clock.elapsed", property(lambda _: 600.0 * len(late)))

    def watch(done, total, label):
        if "compile_s" in label:
            threading.Timer(0.5, late.append, (True,)).start()

    backends = [Waiting(ms=1), Waiting(compile_s=200)]
    tuned = tune(classifier_case(), backends=backends, progress=watch, time_limit=600)
    assert tuned.met and options(tuned.rows) == [{}, {"ms": 1}, {"ms": 1}]
    assert "The time limit ended the run" in tuned.message


def test_with_no_time_for_a_candidate_it_claims_nothing_about_them(tune):
    model = torch.nn.BatchNorm1d(4)
    tuned = tune(tk.Case(model, x := torch.randn(8, 4)), backends="onnxruntime", time_limit=1e-3)
    assert tuned.met and len(tuned.rows) == 1
    assert tuned.message.startswith("Nothing but eager fp32 gave a usable result")
    assert "The time limit ended the run" in tuned.message
    assert "tk.inference(model.eval(), " in tuned.code

    model(x)  # In train mode this moves the statistics.
    with pytest.raises(tk.UsageError, match="changed since it was tuned"):
        tuned.model(x)


def test_a_model_that_crashes_in_eager_ends_the_search_at_once(tune, tmp_path):
    with pytest.raises(WorkerFailed, match="exited with status 3"):
        tune(tk.Case(lambda x: os._exit(3), torch.ones(2)), backends="onnxruntime")
    assert len(tk.load(tmp_path / "runs.db")) == 1


@pytest.mark.parametrize(
    ("arguments", "remedy"),
    [
        ({"metric": "accuracy"}, "give the scorer to the case"),
        ({"metric": "score_drop"}, "needs data"),
        ({"budget": -1}, "at least 0"),
        ({"time_limit": 0}, "positive"),
        ({"backends": "onxruntime"}, "onnxruntime"),
    ],
)
def test_a_wrong_call_is_refused_before_anything_is_stored(tune, arguments, remedy, tmp_path):
    with pytest.raises(tk.UsageError, match=remedy):
        tune(tk.Case(Classifier(), torch.randn(2, 16)), **arguments)
    assert not (tmp_path / "runs.db").exists()


def test_data_that_cannot_be_scored_ends_the_search_at_once(tune):
    with pytest.raises(tk.UsageError, match="ZeroDivisionError"):
        tune(classifier_case(metric=lambda output, target: 1 / 0))


@pytest.mark.slow
def test_the_command_saves_a_bundle_that_verifies_and_exits_with_1_on_a_miss(tmp_path, capfd):
    (file := tmp_path / "net.py").write_text(CASE_FILE)
    call = ["tune", str(file), "-b", "onnxruntime", "-p", "fp32", "--store", str(tmp_path / "s.db")]
    assert main([*call, "--out", str(tmp_path / "fast")]) == 0
    assert "The fastest within the budget of 0.01 on score_drop is onnx" in capfd.readouterr().out
    assert main(["verify", str(tmp_path / "fast")]) == 0
    assert tk.load_bundle(tmp_path / "fast")(features=torch.ones(5, 16))["logits"].shape == (5, 4)

    strict = [*call, "--budget", "1e-12", "--budget-on", "error", "--format", "json"]
    capfd.readouterr()
    assert main([*strict, "--out", str(tmp_path / "none")]) == 1
    assert json.loads(capfd.readouterr().out)[0]["met"] is False
    assert not (tmp_path / "none").exists()
    assert main([*call, "--out", str(tmp_path)]) == 2


@pytest.mark.slow
def test_an_onnx_file_is_tuned_against_onnx_runtime(tune, tmp_path):
    model, x = torch.nn.Linear(16, 4).eval(), torch.randn(8, 16)
    torch.onnx.export(model, (x,), tmp_path / "net.onnx", dynamo=True, verbose=False)
    tuned = tune(tmp_path / "net.onnx", precisions=None)
    assert tuned.met and tuned.row["baseline"] == "onnxruntime fp32"
    assert torch.allclose(tuned.model(x), model(x), atol=0.05)
