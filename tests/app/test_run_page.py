import hashlib
import json
import os
import shlex
import sys
from dataclasses import replace

import pytest
from streamlit import config
from streamlit.testing.v1 import AppTest

import toolkit as tk
from tests.analysis.rows import ROOT, frame, row
from toolkit.analysis.groups import complete
from toolkit.jobs import capabilities, checks
from toolkit.jobs.capabilities import BackendCapabilities
from toolkit.jobs.explanations import EXPLANATIONS, start_explanation
from toolkit.jobs.job import Job
from toolkit.jobs.survey import survey
from toolkit.jobs.sweeps import SWEEPS

APP = ROOT / "app"
MODEL = """
import torch

Model = torch.nn.Identity


def get_inputs():
    return [torch.randn(4)]
"""


@pytest.fixture(scope="module")
def known():
    found = survey()
    cpu = found.devices["cpu"]
    backends = cpu.backends | {"absent": BackendCapabilities(problem="Try **pip** install absent.")}
    defaults = dict.fromkeys(cpu.default_backends, ("eager", "onnxruntime"))
    return replace(
        found, devices={"cpu": replace(cpu, backends=backends, default_backends=defaults)}
    )


@pytest.fixture(autouse=True)
def store(known, tmp_path, monkeypatch):
    monkeypatch.setenv("OPGAUGE_HOME", str(tmp_path))
    monkeypatch.setattr(sys, "argv", ["streamlit_app.py"])
    monkeypatch.syspath_prepend(APP)
    monkeypatch.setattr(capabilities, "_known", [known])
    monkeypatch.setattr(checks.Checker, "_ask", lambda _, question: checks.find_problem(*question))
    before = config.get_option("server.address")
    listen("localhost")
    yield tmp_path / "runs.db"
    listen(before)
    for slot in (SWEEPS, EXPLANATIONS):
        if slot.job:
            slot.job.cancel()
            slot.job.wait()
        slot.job = None


def listen(address):
    config.set_option("server.address", address)


def opened():
    page = AppTest.from_file(str(APP / "run_page.py"), default_timeout=120).run()
    assert not page.exception
    return page


def labelled(elements, label):
    return next(element for element in elements if element.label == label)


def count(page):
    assert not page.exception
    return page.markdown[0].value.replace("\N{MULTIPLICATION SIGN}", "x")


def texts(page):
    return "\n".join(element.value for element in page.text)


def command(page):
    return shlex.split(page.code[-1].value)[2:-2]


def test_the_controls_make_the_count_and_the_command():
    page = opened()
    assert count(page) == "**6 trials**: 1 case x 2 backends x 3 precisions"
    labelled(page.number_input, "filters").set_value(12).run()
    labelled(page.button_group, "Cases of conv3d").set_value("Grid").run()
    labelled(page.multiselect, "stride").set_value(["1", "2"])
    labelled(page.multiselect, "optimize").set_value(["all", "basic"])
    labelled(page.button_group, "Precisions").set_value(["bf16"]).run()
    assert count(page) == "**6 trials**: 2 cases x 3 backends x 1 precision"
    assert command(page) == [
        *("conv3d:filters=12:stride=1", "conv3d:filters=12:stride=2", "-b", "eager"),
        *("-b", "onnxruntime:optimize=all", "-b", "onnxruntime:optimize=basic", "-p", "bf16"),
    ]


def test_every_family_s_untouched_form_is_one_case(known):
    from toolkit.cases.targets import resolve

    page = opened()
    labelled(page.button_group, "Families of ops").set_value(list(known.families)).run()
    targets = command(page)[: len(known.families)]
    assert f" {len(known.families)} cases " in count(page)
    assert [case._origin.family for case in resolve(targets)] == list(known.families)


def test_a_backend_that_cannot_run_says_why():
    page = opened()
    assert labelled(page.checkbox, "absent").disabled
    assert "Unavailable. Try **pip** install absent." in texts(page)
    labelled(page.button_group, "Mode").set_value("train").run()
    assert labelled(page.checkbox, "onnxruntime").disabled
    assert command(page)[1:] == ["-b", "eager", "-p", "fp32,amp-fp16,amp-bf16", "--mode", "train"]


def test_a_wrong_entry_blocks_the_start():
    page = opened()
    labelled(page.text_input, "shape").set_value("[big](x)").run()
    assert "shape must be sizes such as 2x3x4, not '[big](x)'" in texts(page)
    assert labelled(page.button, "Start").disabled


def test_no_control_names_a_file_unless_the_app_is_on_localhost():
    def labels():
        page = opened()
        if not (box := labelled(page.checkbox, "tensorrt")).disabled:
            box.check().run()
        return {element.label for element in [*page.text_input, *page.multiselect, *page.pills]}

    assert "Case file or model" in labels()
    listen("0.0.0.0")
    assert not {"Case file or model", "Real models", "engine_dir"} & labels()


def test_one_illegal_case_blocks_the_start():
    page = opened()
    labelled(page.number_input, "groups").set_value(4).run()
    assert "groups must divide the 3 input channels" in texts(page)
    assert labelled(page.button, "Start").disabled


def test_an_illegal_option_leaves_out_its_backend_only():
    page = opened()
    labelled(page.multiselect, "opset").set_value(["3", "21"]).run()
    assert "opset must be" in texts(page)
    assert command(page)[1:5] == ["-b", "eager", "-b", "onnxruntime:opset=21"]


@pytest.mark.parametrize("name", ["model.py", "model.pt2", "model.onnx", "hf:owner/name:batch=8"])
def test_a_model_comes_with_its_data_and_the_quantised_precisions(tmp_path, name):
    (data := tmp_path / "data.npz").touch()
    if not name.startswith("hf:"):
        (path := tmp_path / name).touch()
        name = str(path)
    page = opened()
    labelled(page.text_input, "Case file or model").set_value(name).run()
    labelled(page.text_input, "Data").set_value(str(data)).run()
    labelled(page.selectbox, "Metric").set_value("cosine").run()
    labelled(page.button_group, "Calibrators").set_value(["minmax", "mse"]).run()
    is_onnx = name.endswith(".onnx")
    assert command(page) == [
        f"{name}:data={data}:metric=cosine",
        *["-b", "eager"] * (not is_onnx),
        *("-b", "onnxruntime", "-p"),
        f"fp32,fp16,{'bf16,' * (not is_onnx)}int8,int8:calibrator=mse,int8-dynamic",
    ]


def test_a_family_that_the_user_has_edited_stays_beside_a_model():
    page = opened()
    labelled(page.number_input, "filters").set_value(12).run()
    labelled(page.button_group, "Real models").set_value(["models/unet"]).run()
    assert command(page)[:2] == ["conv3d:filters=12", "models/unet"]


def test_tuning_takes_one_case():
    page = opened()
    labelled(page.button_group, "Task").set_value("Tune").run()
    labelled(page.number_input, "Budget").set_value(0.02)
    labelled(page.button_group, "Real models").set_value(["models/unet"]).run()
    assert shlex.split(page.code[-1].value)[1:5] == ["tune", "models/unet", "--budget", "0.02"]
    labelled(page.button_group, "Whole suites of ops").set_value(["quick"]).run()
    assert count(page) == "Choose one case to tune, not 6."
    assert labelled(page.button, "Start").disabled


def abort(report, targets, arguments):
    print("last words", flush=True)
    os.abort()


@pytest.mark.slow
def test_a_sweep_that_dies_is_reported_with_its_last_output(monkeypatch):
    start = Job.__init__
    monkeypatch.setattr(Job, "__init__", lambda job, _, *a: start(job, f"{__name__}:abort", *a))
    labelled(opened().button, "Start").click().run()
    assert SWEEPS.job.wait(600) == "died"
    other_tab = opened()
    assert "SIGABRT" in texts(other_tab)
    assert "last words" in other_tab.code[0].value


def stored(**changes):
    return complete(frame(row(**changes))).iloc[0].to_dict()


def file_row(path, source=MODEL):
    path.write_text(source)
    params = json.dumps({"sha256": hashlib.sha256(MODEL.encode()).hexdigest()[:16]})
    return stored(target=str(path), family="conv3d", params=params)  # A row can lie.


def button_page(values):
    def script(values):
        from explain_button import explain_button

        explain_button(values)

    page = AppTest.from_function(script, args=(values,), default_timeout=120).run()
    assert not page.exception
    return page


def test_explain_shows_the_command_and_the_code_that_it_would_run(tmp_path, store):
    page = button_page(file_row(path := tmp_path / "my model.py"))
    words = shlex.split(page.code[0].value)
    assert words[:7] == ["opgauge", "explain", str(path), "-p", "fp32", "-b", "eager"]
    assert page.code[1].value.strip() == MODEL.strip()
    assert page.button and EXPLANATIONS.job is None


def test_explain_refuses_a_file_that_the_trial_did_not_run(tmp_path):
    page = button_page(file_row(tmp_path / "model.py", MODEL + "print('new')"))
    assert not page.button and "not the file that this trial ran" in texts(page)


@pytest.mark.parametrize("target", ["", "--help", "relative.py", "/no/such/file.py"])
def test_explain_says_why_a_row_cannot_be_run_again(target):
    page = button_page(stored(target=target))
    assert not page.button and "explain" in texts(page)


def test_explain_draws_the_data_of_the_trial_s_own_seed():
    for target in ("conv3d:stride=2@large-mean", "conv3d/same"):
        page = button_page(stored(target=target, seed=7))
        words = shlex.split(page.code[0].value)
        assert page.button and (words[2], *words[-2:]) == (target, "--seed", "7")


def test_explain_knows_a_case_file_that_windows_saved(tmp_path):
    values = file_row(path := tmp_path / "model.py")
    path.write_text(MODEL, encoding="utf-16", newline="\r\n")
    assert button_page(values).code[1].value.strip() == MODEL.strip()


def test_explain_offers_no_command_that_would_write_to_an_export(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["streamlit_app.py", f"--store={tmp_path / 'a.parquet'}"])
    page = button_page(stored(target="conv3d/same"))
    assert not page.button and not page.code and "opgauge import" in page.info[0].value


def test_explain_runs_no_file_for_another_machine(tmp_path, store):
    listen("0.0.0.0")
    assert button_page(stored(target="conv3d/small")).button
    engines = stored(target="conv3d/small", backend="tensorrt", options={"engine_dir": "/x"})
    for values in (file_row(tmp_path / "model.py"), engines):
        page = button_page(values)
        assert not page.button and not page.code
        with pytest.raises(tk.UsageError, match="may name a file"):
            start_explanation(values, store, local=False)


@pytest.mark.slow
def test_explain_stores_the_blame_of_a_swept_row(store):
    case = ROOT / "tests" / "field" / "layernorm_by_hand_fp16.py"
    rows = tk.sweep(case, "eager", "fp16", seed=3, timing_budget=0.01, progress=False)
    page = button_page(complete(rows).iloc[0].to_dict())
    page.button[0].click().run()
    assert EXPLANATIONS.job.wait(900) == "finished", EXPLANATIONS.job.log
    blame = tk.load(store, "blame")
    assert set(blame["trial_key"]) == set(rows["trial_key"])
    assert "overflow" in set(blame["event"])
