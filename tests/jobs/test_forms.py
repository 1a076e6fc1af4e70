"""From a family's signature to a request, checked against what a real sweep plans."""

import inspect
import shlex
import socket
import types
from pathlib import Path
from typing import Literal

import psutil
import pytest

import toolkit as tk
from toolkit.backends.registry import find_backend
from toolkit.base.errors import UsageError
from toolkit.base.specs import exact_spec
from toolkit.cases.targets import resolve
from toolkit.jobs import access
from toolkit.jobs.checks import Checker, find_problem
from toolkit.jobs.explanations import case_source, require_explainable
from toolkit.jobs.request import TUNING_DEFAULTS, Request, combinations, count_cases
from toolkit.jobs.survey import describe_family, survey
from toolkit.jobs.sweeps import SWEEPS, start_sweep


@pytest.fixture(scope="module")
def known():
    return survey()


@pytest.fixture
def surveyed(known, monkeypatch):
    monkeypatch.setattr(access, "capabilities", lambda: known)


def grid(known, family, **texts):
    return combinations(family, known.families[family].parameters, texts)


def test_a_new_family_is_described_by_its_signature():
    def build(
        distribution: str = "normal",
        *,
        size: tuple[int, ...] | None = None,
        gain: float = 1.0,
        style: Literal["a", "b"] = "a",
    ):
        raise NotImplementedError

    module = types.ModuleType("novel", "A new op.\n\nMore.")
    module.build, module.SUITES = build, {"core": {"wide": {"size": (2, 64)}}}
    family = describe_family(module)
    size, gain, style, distribution = family.parameters
    assert family.summary == "A new op."
    assert (size.kinds, size.examples) == (("shape", "none"), (None, (2, 64)))
    assert (gain.read("2"), size.read("7"), size.read("2 x 3")) == (2.0, (7,), (2, 3))
    assert (style.closed, style.examples) == (True, ("a", "b"))
    assert "large-mean" in distribution.examples


def test_a_grid_makes_the_cases_that_were_typed(known):
    targets = grid(
        known, "conv3d", stride=["1", "1,2,2", "1x2x2"], padding=["VALID"], bias=["false"]
    )
    assert targets == ["conv3d:stride=1:padding=VALID", "conv3d:stride=1x2x2:padding=VALID"]
    assert [case.model.geometry["stride"] for case in resolve(targets)] == [1, (1, 2, 2)]
    (case,) = resolve(grid(known, "fc_add_layer_norm", addend_shape=["256"], activation=[""]))
    assert case.args[1].shape == (256,)


@pytest.mark.parametrize(
    "texts",
    [
        {"filters": ["2.5"]},
        {"filters": ["true"]},
        {"shape": ["wide"]},
        {"padding": ["SAME:groups=3"]},
        {"distribution": ["cauchy"]},
    ],
)
def test_a_wrong_entry_names_its_family_and_parameter(known, texts):
    with pytest.raises(UsageError, match=f"^conv3d: {next(iter(texts))} "):
        grid(known, "conv3d", **texts)


def test_an_endless_grid_is_refused(known):
    many = [str(n) for n in range(1, 12)]
    with pytest.raises(UsageError, match="1331 combinations"):
        grid(known, "conv3d", filters=many, groups=many, kernel=many)


def test_a_case_named_twice_is_counted_once(known):
    targets = ["quick", "instance_norm", "instance_norm/1d", "instance_norm:shape=4x10x64"]
    targets += ["instance_norm:epsilon=0.001", "conv_norm_pool:shape=4x2x6x6"]
    cases = resolve(targets)
    distinct = {repr((c._origin.family, c._origin.params, c._origin.distribution)) for c in cases}
    assert count_cases(targets, known) == len(distinct) < len(cases)


def test_backend_options_come_with_their_choices(known):
    inductor = known.devices["cpu"].backends["inductor"]
    mode = next(option for option in inductor.options if option.name == "mode")
    assert mode.closed and {"default", "max-autotune"} <= set(mode.examples)
    specs = combinations("inductor", inductor.options, {"mode": mode.examples})
    assert tuple(find_backend(spec).mode for spec in specs) == mode.examples


def test_the_command_keeps_odd_names_whole():
    request = Request(("/a b/$(x).py",), ("eager",), ("fp32", "bf16"), {"timing_budget": 0.5})
    assert shlex.split(request.command(Path("/it's.db"))) == [
        *("opgauge", "sweep", "/a b/$(x).py", "-b", "eager", "-p", "fp32,bf16"),
        *("--timing-budget", "0.5", "--store", "/it's.db"),
    ]


@pytest.mark.parametrize(
    "target",
    [
        *("conv3d:groups=3", "conv3d:groups=4", "conv3d:kernel=9:padding=VALID", "conv3d:stride=0"),
        *("instance_norm:epsilon=-1", "instance_norm:shape=2x3x4", "softmax_linear:shape=7"),
        *("fc_add_layer_norm:activation=elu", "conv_norm_pool:shape=1x1x1x1"),
    ],
)
def test_the_check_agrees_with_really_building_the_case(target):
    try:
        resolve(target)
    except UsageError as error:
        assert (problem := find_problem("case", target)) and str(error).endswith(problem)
    else:
        assert not find_problem("case", target)


def test_the_check_survives_a_size_that_torch_cannot_hold():
    assert find_problem("case", f"conv3d:filters={10**30}")


def test_the_check_passes_every_named_case(known):
    for name, family in known.families.items():
        for params in (params for suite in family.suites.values() for params in suite.values()):
            assert not find_problem("case", exact_spec(name, params))


def test_the_check_runs_no_file_that_a_value_names(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "conv3d:padding=model.py").write_text("open('ran', 'w')")
    assert "padding must be" in find_problem("case", "conv3d:padding=model.py")
    assert not (tmp_path / "ran").exists()


@pytest.mark.slow
def test_the_checker_answers_from_its_own_process_and_remembers():
    checker, specs = Checker(), ["onnxruntime:opset=3", "onnxruntime:opset=21"]
    before = psutil.Process().children()
    found = checker.problems("backend", specs)
    checker.close()
    assert list(found) == specs[:1] and "opset must be" in found[specs[0]]
    assert checker.problems("backend", specs) == found
    assert psutil.Process().children() == before


def test_the_form_has_the_defaults_of_tune():
    parameters = inspect.signature(tk.tune).parameters
    assert {name: parameters[name].default for name in TUNING_DEFAULTS} == TUNING_DEFAULTS


@pytest.mark.parametrize(
    "request_",
    [
        Request(("model.py",)),
        Request(("quick", "/tmp/model")),
        Request(("conv3d.py",)),
        Request(("conv3d/../model",)),
        Request(("conv3d/model.py",)),
        Request(("conv3d:padding=model.py",)),
        Request(("conv3d:padding=x/sweep.toml",)),
        Request(("quick",), ("tensorrt:engine_dir=engines",)),
        Request(("quick",), ("plugin:library=mine",)),
        Request(("model.onnx",)),
        Request(("model.pt2",)),
        Request(("hf:distilgpt2",)),
        Request(("models",)),
        Request(("models/minilm",)),
        Request(("hf:distilgpt2",), tunes=True),
        Request(("conv3d/small",), settings={"data": "inputs"}),
        Request(("conv3d/small",), settings={"reference": "model.py"}),
        Request(("conv3d/small",), settings={"ray": "auto"}, tunes=True),
    ],
)
def test_another_machine_cannot_name_a_file(surveyed, tmp_path, request_):
    before = SWEEPS.job
    with pytest.raises(UsageError, match="may name a file"):
        start_sweep(request_, tmp_path / "runs.db", local=False)
    assert SWEEPS.job is before


def test_another_machine_can_name_everything_built_in(surveyed, known):
    named = [
        f"{n}/{label}" for n, f in known.families.items() for s in f.suites.values() for label in s
    ]
    spelled = grid(known, "instance_norm", epsilon=["1e-7", "0.25"], shape=["2x3x4"])
    assert all(map(access.is_built_in, [*named, *spelled, *known.families]))
    access.require_harmless(known.suites, ["inductor:mode=max-autotune", "tensorrt:opset=21"])


@pytest.mark.parametrize(
    ("address", "headers", "local"),
    [
        ("localhost", {"Host": "localhost:8501", "Origin": "http://localhost:8501"}, True),
        ("127.0.0.1", {"Host": "[::1]:8501"}, True),
        (None, {"Host": "localhost:8501"}, False),
        ("0.0.0.0", {"Host": "localhost:8501"}, False),
        ("unix:///run/app.sock", {}, False),
        ("localhost", {"Host": "localhost.example:8501"}, False),
        ("localhost", {"Host": "localhost", "Origin": "https://example.com"}, False),
        ("localhost", {"Host": "localhost", "X-Forwarded-For": "192.0.2.1"}, False),
    ],
)
def test_who_counts_as_local(address, headers, local):
    assert access.is_local(address, headers) == local


def test_the_sockets_outrank_the_setting():
    with socket.create_server(("", 0)):
        assert not access.is_local("localhost", {})
    assert access.is_local("localhost", {})


def test_a_real_model_is_explained_without_a_file_but_only_at_this_machine():
    trial = {"target": "models/unet", "backend": "eager", "options": "{}"}
    assert case_source(trial) is None
    with pytest.raises(UsageError, match="use the command line"):
        require_explainable(trial, local=False)
    with pytest.raises(UsageError, match="Cannot read the case file"):
        case_source({"target": "models/unet.py"})


def test_the_form_offers_no_suite_that_the_families_lack(monkeypatch):
    monkeypatch.setattr("toolkit.cases.catalog.SUITES", ("quick", "models"))
    monkeypatch.setattr("toolkit.jobs.survey._device", lambda device: None)
    assert survey().suites == ("quick",)
