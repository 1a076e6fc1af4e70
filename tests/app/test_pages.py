import io
import json
from urllib.parse import parse_qs

import pandas as pd
import pytest
import streamlit as st
from streamlit.testing.v1 import AppTest

import toolkit as tk
from tests.analysis.rows import (
    ROOT,
    SHOWN_TRACEBACK,
    TRACEBACK,
    python,
    refused,
    row,
    scored,
    write_store,
)
from toolkit.store.exchange import export_file
from toolkit.store.recorded import recorded_files

SCRIPT = ROOT / "app" / "streamlit_app.py"
HOSTILE = "=[norm](x) <img src=x> **b** :red[c] $d$ " + "long" * 100
ROWS = (
    row(kernels="aten.conv3d", target="conv3d/same", tool="sweep"),
    row("inductor", "bf16", 3, 1e-2),
    refused("onnxruntime", message="No **bf16** <b>here</b>."),
    row(case="norm", minute=1),
)
VIEWS = [("tradeoffs", {}), ("matrix", {}), ("trial", {}), ("compare", {})]
VIEWS += [
    ("scaling", {"view": v}) for v in ("parameters", "shapes", "roofline", "payback", "drift")
]


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("OPGAUGE_HOME", str(tmp_path))
    monkeypatch.setattr("sys.argv", [str(SCRIPT)])
    monkeypatch.syspath_prepend(SCRIPT.parent)
    return tmp_path / "runs.db"


def opened(name="tradeoffs", **query):
    script = SCRIPT if name == "tradeoffs" else SCRIPT.with_name(f"{name}_page.py")
    page = AppTest.from_file(str(SCRIPT), default_timeout=120)
    if script != SCRIPT:
        page.query_params["backend"] = "none such"  # The first page then ends early.
        page.run().switch_page(script.name)
    page.query_params = query
    page.run()
    assert not page.exception
    return page


def every_view():
    page = opened()
    for name, query in VIEWS:
        page.query_params = dict(query)
        assert not page.switch_page(f"{name}_page.py").run().exception
        yield name, page


def fastest(page):
    table = page.dataframe[0].value
    return dict(zip(table["case"], table["choice"], strict=True))


def traces(page):
    return json.loads(page.get("plotly_chart")[0].proto.spec)["data"]


def plotted(page):
    return sorted(x for trace in traces(page) if "hovertext" in trace for x in trace["x"])


def texts(page):
    return "\n".join(element.value for element in page.text)


def html(page):
    return "".join(element.proto.body for element in page.main.get("html"))


def test_an_empty_store_opens_on_the_recorded_runs_and_names_their_machine(store):
    machine = tk.load(recorded_files()[0])["machine"][0]
    page = opened()
    assert f"Your store is empty, so these are runs recorded on {machine}" in texts(page)
    assert plotted(page)
    assert opened(source="store").subheader[0].value == "No results yet"
    assert not store.exists()


def test_a_bad_store_is_a_message_and_the_recorded_runs_still_open(store):
    store.write_text("not a database" * 20)
    page = opened()
    assert "cannot be read" in page.error[0].value
    assert str(store) in page.main.text[0].value
    assert "These are runs recorded on" in texts(opened(source="recorded"))


def test_it_opens_on_the_default_store_and_follows_it(store):
    write_store(store, *ROWS)
    page = opened()
    assert fastest(page) == {"conv": "inductor bf16", "norm": "eager fp32"}
    assert plotted(page) == [1, 1, 3]
    assert "recorded" not in texts(page)
    assert "No **bf16** &lt;b&gt;here" in html(page)
    write_store(store, row(case="later", minute=2))
    assert next(iter(fastest(page.run()))) == "later"


def test_it_opens_on_a_named_store(store, monkeypatch):
    other = write_store(store.with_name("other.db"), row(case="elsewhere"))
    monkeypatch.setattr("sys.argv", [str(SCRIPT), f"--store={other}"])
    assert list(fastest(opened())) == ["elsewhere"]


def test_filters_and_the_budget_change_the_answer_and_the_url(store):
    write_store(store, *ROWS)
    page = opened()
    page.multiselect("run").set_value(["run0"]).run()
    assert (fastest(page), plotted(page)) == ({"conv": "inductor bf16"}, [1, 3])
    assert 'backend="inductor", precision="bf16"' in page.code[0].value
    page.select_slider("budget").set_value("1e-3").run()
    assert fastest(page) == {"conv": "eager fp32"}
    assert 'backend="eager", precision="fp32"' in page.code[0].value
    links = [parse_qs(link.proto.query_string) for link in page.get("page_link")]
    assert links == [{"run": ["run0"], "budget": ["1e-3"]}] * 6
    page.multiselect("backend").set_value(["onnxruntime"]).run()
    assert (fastest(page), plotted(page)) == ({"conv": "none"}, [])


def test_a_stale_url_says_what_is_missing_and_can_be_cleared(store):
    write_store(store, *ROWS)
    page = opened(run="gone", budget="nan", page="-3", cases="0", source="else")
    assert "No trial matches" in page.info[0].value
    assert "no run gone" in texts(page)
    assert len(fastest(page.button("clear_all").click().run())) == 2
    assert "do not hold the trial" in opened("trial", trial="gone").warning[0].value


def test_a_failure_on_another_page_is_listed_beside_the_chart(store):
    crash = refused("mine", status="crash", case="last")
    write_store(store, *(row(case=f"c{n}") for n in range(4)), crash)
    page = opened(cases="4")
    assert len(plotted(page)) == 4
    assert "crash" in html(page) and "mine fp32" in html(page)


def test_each_machine_gets_its_own_answer(store):
    write_store(store, row(), row("a", speedup=2), row(minute=1, machine="M2"))
    assert fastest(opened()) == {"conv (Test CPU)": "a fp32", "conv (M2)": "eager fp32"}


def test_downloads_hold_every_filtered_row_and_no_formula(store, monkeypatch):
    write_store(store, *ROWS, row(case=HOSTILE, kernels="k"))
    files = {}
    monkeypatch.setattr(
        st, "download_button", lambda _, data, name, *a, **k: files.update({name: data})
    )
    opened("matrix", backend="eager")
    rows = pd.read_parquet(io.BytesIO(files["opgauge-trials.parquet"]()))
    assert sorted(rows["case"]) == [HOSTILE, "conv", "norm"]
    assert set(rows["kernels"]) == {"aten.conv3d", "", "k"}
    cases = pd.read_csv(io.BytesIO(files["opgauge-trials.csv"]()))["case"]
    assert len(cases) == 3 and not cases.str.startswith("=").any()
    opened(backend=["inductor", "onnxruntime"], budget="1e-3")
    answers = pd.read_parquet(io.BytesIO(files["opgauge-fastest.parquet"]()))
    assert list(answers["caveats"]) == ["1 over the error budget, 1 unsupported"]


def test_the_trial_page_shows_the_named_row_whatever_the_filters(store):
    write_store(store, *ROWS, row(minute=2, status="inaccurate"))
    page = opened("trial", trial=ROWS[0]["trial_key"], of="run0", backend="inductor")
    assert "eager fp32 is correct" in texts(page)
    repeat, deploy, explain, kernels = (code.value for code in page.code)
    assert repeat == "opgauge sweep conv3d/same -b eager -p fp32 --device cpu"
    assert "\nmodel = tk.inference(" in deploy and kernels == "aten.conv3d"
    assert explain.startswith("opgauge explain conv3d/same -p fp32 -b eager")
    assert "eager fp32 is wrong" in texts(opened("trial"))


def test_blame_of_another_row_of_the_trial_is_shown(store):
    blame = [{"module": "encoder.fc", "cause": 1.0, "responsible": True}]
    write_store(
        store, ROWS[0], row(speedup=None, minute=1, tool="explain", details={"blame": blame})
    )
    page = opened("trial", trial=ROWS[0]["trial_key"], of="run0")
    assert "encoder.fc" in page.get("plotly_chart")[0].proto.spec
    assert not any("opgauge explain" in code.value for code in page.code)


def test_a_series_holds_its_own_cases_when_the_newest_run_comes_first(store):
    def sized(size, speedup, **changes):
        return row(speedup=speedup, case=f"n{size}", family="net", params={"n": size}, **changes)

    later = {"mode": "backward", "minute": 1}
    write_store(store, sized(1, 2), sized(8, 3), sized(1, 5, **later), sized(8, 7, **later))
    lines = [trace for trace in traces(opened("scaling")) if "error_y" in trace]
    assert [line["y"] for line in lines] == [[5, 7], [2, 3]]


def test_a_fault_of_the_whole_trial_shows_at_each_of_its_shapes(store):
    def ranged(backend, status, *verdicts):
        pairs = zip(("1x8", "32x8"), verdicts, strict=True)
        shapes = [{"shape": shape, "status": s, "latency_ms": 1.0} for shape, s in pairs]
        return row(backend, status=status, params={"dynamic": {}}, details={"shapes": shapes})

    stale, late = (
        ranged("stale", "inaccurate", "ok", "ok"),
        ranged("late", "inaccurate", "ok", "inaccurate"),
    )
    write_store(store, stale, late, ranged("good", "ok", "ok", "ok"))
    drawn = [trace for trace in traces(opened("scaling", view="shapes")) if "hovertext" in trace]
    assert {trace["name"]: trace["marker"]["symbol"] for trace in drawn} == {
        "stale fp32": ["x-thin", "x-thin"],
        "late fp32": ["circle", "x-thin"],
        "good fp32": ["circle", "circle"],
    }


def test_the_trial_page_gives_a_fallback_no_speed_up_and_parameters_in_full(store):
    samples = {"samples": [{"pair": 0, "baseline_ms": 2.0, "latency_ms": 1.0}]}
    fell_back = refused("b", status="fallback", params={"scale": 0.12345}, details=samples)
    write_store(store, row("a", details=samples), fell_back)
    page = opened("trial", backend="a")
    assert "ratio" in {trace.get("name") for trace in traces(page)}
    page.query_params = {"backend": "b"}
    assert not page.run().get("plotly_chart")
    assert ["scale", "0.12345"] in page.dataframe[0].value.to_numpy().tolist()


def test_compare_takes_the_newest_run_and_the_last_one_like_it(store):
    write_store(store, row("a"), row(case="other", minute=1), row("a", minute=2, status="crash"))
    page = opened("compare")
    assert page.error[0].value == "1 trial compared: 1 regression."
    assert list(page.dataframe[0].value["status"]) == ["ok -> crash"]


def test_compare_pairs_a_case_object_with_its_row_of_an_older_format(store):
    older = row(case_key="old", family="custom", format_version=None)
    write_store(store, older, row(family="custom", minute=2, status="crash"))
    page = opened("compare")
    assert page.error[0].value == "1 trial compared: 1 regression."
    assert "Paired by description" in texts(page)


def test_a_trial_shows_its_traceback_folded_and_as_text(store):
    write_store(store, refused("a", status="error", traceback=TRACEBACK))
    (folded,) = [part for part in opened("trial").expander if part.label == "Traceback"]
    assert folded.code[0].value == SHOWN_TRACEBACK


def test_every_view_takes_hostile_names_and_shows_them_as_text(store):
    named = dict.fromkeys(["family", "message", "machine", "kernels"], HOSTILE)
    details = {
        "shapes": [{"shape": s, "status": "ok", "error": 1e-7} for s in ("1x8", "32x8")],
        "steps": [{"step": 1, "loss_error": 1e-7}],
    }
    measured = dict.fromkeys(["flops", "bytes", "peak_gflops", "peak_gbps", "compile_s"], 1.0)
    rows = [
        row(HOSTILE, speedup=2, minute=minute, case=f"{HOSTILE}{n}", params={"n": n, "dynamic": {}})
        | {"mode": "train", "baseline_ms": 1.0, "details": details, **named, **measured}
        for minute in (0, 1)
        for n in (1, 2)
    ]
    write_store(store, *rows, refused(HOSTILE, status="error", case=HOSTILE, **named))
    for name, page in every_view():
        assert name == "trial" or any("hovertext" in trace for trace in traces(page))
        marked_up = [*page.markdown, *page.caption, *page.info, *page.error, *page.warning]
        assert not any("norm" in element.value for element in marked_up)
        assert "<img" not in html(page)


@pytest.mark.slow
def test_every_view_of_a_store_of_failures_says_what_to_do(store):
    write_store(store, refused("a", status="crash"), refused("b", status="timeout"))
    for name, page in every_view():
        assert page.info or name in ("tradeoffs", "matrix")
    assert "no choice qualifies within an error of 0.01 (1 crash, 1 timeout)." in texts(opened())


def test_viewing_results_never_imports_torch(store):
    write_store(store, *ROWS)
    script = f"""
import sys
from streamlit.testing.v1 import AppTest

sys.path.insert(0, {str(SCRIPT.parent)!r})
page = AppTest.from_file({str(SCRIPT)!r}, default_timeout=120).run()
assert page.get("plotly_chart")
for name in ("matrix", "scaling", "trial", "compare"):
    assert not page.switch_page(f"{{name}}_page.py").run().exception
assert "torch" not in sys.modules
"""
    done = python("-c", script)
    assert done.returncode == 0, done.stderr


def test_later_pages_and_the_other_tables_hold_the_remaining_rows(store):
    write_store(
        store, *(row(case=f"c{n}", speedup=n + 1) for n in range(5)), refused("a", case="c0")
    )
    page = opened(page="99")
    assert plotted(page) == [5]
    for tab, statuses in {"not-run": ["unsupported"], "all": ["ok"] * 5 + ["unsupported"]}.items():
        page.query_params["table"] = tab
        assert sorted(page.run().dataframe[0].value["status"]) == statuses


def test_the_chart_that_skips_plotly_s_checks_equals_the_checked_one(store):
    rows = (*ROWS, row("mine", error=0, emulated=True), row("bad", status="inaccurate"))
    write_store(store, *rows)
    shown = json.loads(opened(run="run0", budget="1e-3").get("plotly_chart")[0].proto.spec)
    checked = json.loads(tk.plots.tradeoff(tk.load(store, run_id="run0"), 1e-3).to_json())
    assert shown["data"] == checked["data"]
    del checked["layout"]["template"]
    assert {name: shown["layout"][name] for name in checked["layout"]} == checked["layout"]


def test_a_later_scan_leaves_the_swept_cases_on_the_first_page(store):
    scanned = (row(case=f"s{n}", speedup=None, minute=5, tool="scan") for n in range(4))
    write_store(store, *ROWS, *scanned)
    assert plotted(opened(cases="4")) == [1, 1, 3]


def test_recorded_parquet_opens_with_the_details_of_its_trials(store, monkeypatch):
    outputs = [{"tensor": "grad weight", "status": "ok", "error": 1e-7, "floor": 1e-7}]
    written = write_store(store.with_name("theirs.db"), row(details={"outputs": outputs}))
    export_file(written, file := store.with_name("theirs.parquet"))
    monkeypatch.setattr("source.recorded_files", lambda: [file])
    page = opened("trial")
    assert "runs recorded on Test CPU" in texts(page)
    assert "grad weight" in page.get("plotly_chart")[0].proto.spec


SCORED = (
    scored(case="unet"),
    scored("onnxruntime", "bf16", 2, 0, case="unet", error=1e-3),
    scored("openvino", "int8", 4, 0.02, case="unet", error=0.1, calibration="4 batches, mse"),
)


def test_the_first_screen_opens_on_the_scored_cases_and_their_drops(store):
    write_store(store, *SCORED, row(case="newer", minute=1))
    assert fastest(opened()) == {"unet": "onnxruntime bf16"}
    page = opened(metric="score_drop", budget="none")
    assert fastest(page) == {"unet": "openvino int8"}
    assert [t["y"] for t in traces(page) if t.get("name") == "openvino" and "hovertext" in t] == [
        [0.02]
    ]
    assert "1 more case without scores" in page.caption[0].value
    assert 'precision="int8", calibration=case)' in page.code[0].value
    cells = page.dataframe[0].value.iloc[0]
    assert cells["metric":"drop's interval"].tolist() == ["dice", 0.88, 0.02, "0.010 to 0.030"]
    assert set(fastest(opened(metric="error"))) == {"unet", "newer"}


def test_a_budget_keeps_its_metric_in_the_url(store):
    write_store(store, *SCORED)
    page = opened()
    page.select_slider[0].set_value("0").run()
    assert dict(page.query_params) == {"budget": "0", "metric": "score_drop"}
    assert fastest(page) == {"unet": "onnxruntime bf16"}
    assert fastest(opened(budget="0", metric="score_drop_high")) == {"unet": "eager fp32"}
    assert fastest(opened(budget="0.05")) == {"unet": "onnxruntime bf16"}  # An error budget.


@pytest.mark.parametrize("budget", ["0,0001", "1_0", "-1", "nan", "1%", "", ["1e-5", "1e-2"]])
def test_a_budget_that_cannot_be_read_is_reported(store, budget):
    write_store(store, *ROWS)
    said = texts(opened(budget=budget))
    assert "This link's budget=" in said and "within an error of 0.01" in said


def test_explain_repeats_the_settings_of_a_training_trial(store):
    settings = {"mode": "train", "threads": 2, "params": {"steps": 3, "lr": 0.5}}
    write_store(store, row(status="nonfinite", target="conv3d/same", tool="sweep", **settings))
    assert opened("trial").code[0].value.endswith("--mode train --threads 2 --steps 3 --lr 0.5")


def test_a_link_to_the_drops_of_unscored_cases_says_what_to_do(store):
    write_store(store, *ROWS)
    assert "None of these cases has a score" in opened(metric="score_drop").info[0].value


def test_every_page_opens_on_scores_and_the_trial_shows_its_calibration(store):
    write_store(store, *SCORED, *(own | {"run_id": "again"} for own in SCORED))
    assert len(list(every_view())) == len(VIEWS)
    page = opened("trial")
    numbers = {metric.label: metric.value for metric in page.metric}
    assert (numbers["Score"], numbers["Score drop"]) == ("0.880", "0.020")
    assert ["calibration", "4 batches, mse"] in page.dataframe[0].value.values.tolist()
    assert "0.020" in traces(opened("matrix", value="score_drop"))[-1]["text"]
