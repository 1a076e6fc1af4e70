"""What users pickled with the release loads, and behaves as it did."""

import pickle

import pytest
import torch
from torch.testing import assert_close

import toolkit as tk
from tests.release import models
from tests.release.surface import DECORATIONS, FIXTURES, ROWS, released

X = models.values(4, 8, start=100)
RUNNING = ["eager", pytest.param("inductor", marks=pytest.mark.slow), "onnxruntime", "fused"]
REPAIRED = ["repaired.pt", "mixed-module.pkl", "mixed-amp.pkl"]
REFUSAL = "tensorrt (can build but not run|is unavailable) on cpu"


def load(name):
    if name.endswith(".pt"):
        return torch.load(FIXTURES / name, weights_only=False)
    return pickle.loads((FIXTURES / name).read_bytes())


def error(result, plain, x=X):
    """The relative L2 error against plain PyTorch in float32."""
    with torch.no_grad():
        expected = plain(x)
    assert (result.dtype, result.shape) == (expected.dtype, expected.shape)
    return float((result.detach() - expected).norm() / expected.norm())


def sweep(cases, backend, precisions, store):
    how = {"device": "cpu", "timing_budget": 1e-3, "progress": False}
    return tk.sweep(cases, backend, precisions, store=store, **how)


def decorated(backend, kind):
    """The saved target, and the same in plain PyTorch."""
    if kind == "module":
        return load(f"{backend}-module.pt"), models.filled(models.Block())
    return load(f"{backend}-function.pkl"), models.block


def keeps_its_wrapper(target, **options):
    """Decorating again changes nothing if, and only if, the options are equal."""
    before = getattr(target, "forward", target)
    again = tk.inference(target, **options)
    return getattr(again, "forward", again) is before


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def test_a_case_keeps_its_fields():
    case = load("case.pkl")
    assert isinstance(case, tk.Case)
    assert (case.name, case.kwargs, case.dynamic, case.loss) == ("saved", {}, ROWS, models.squared)
    assert_close(case.args, (models.values(4, 8),), rtol=0, atol=0)
    assert error(case.model(X), models.filled(models.Block())) < 1e-5


def test_cases_of_every_family_give_the_released_results():
    grid = load("grid.pkl")
    with torch.no_grad():
        results = [case.model(*case.args, **case.kwargs) for case in grid["cases"]]
    assert_close(results, grid["results"], rtol=1e-4, atol=1e-5)


def test_saved_cases_sweep_as_they_did(tmp_path):
    cases = [load("case.pkl"), *load("grid.pkl")["cases"], load("repair.pkl").case]
    rows = sweep(cases, "eager", "fp32", tmp_path / "runs.db")
    assert rows["status"].tolist() == ["ok"] * len(cases), rows["message"].tolist()
    # A family's case is known by its parameters for as long as it is unchanged.
    grid = rows[1:-1]
    assert dict(zip(grid["target"], grid["trial_key"], strict=True)) == released("grid-keys")
    shapes = tk.load(tmp_path / "runs.db", "shapes", trial_key=rows["trial_key"][0])
    assert {"min", "max"} <= set(shapes["point"])


@pytest.mark.parametrize("name", REPAIRED)
def test_a_repaired_module_keeps_its_casts(name):
    model, plain = load(name), models.overflowing()
    assert not models.overflowing().half()(X.half()).isfinite().all()
    assert 1e-5 < error(model(X), plain) < 1e-2
    assert type(model) is type(plain) and model.state_dict().keys() == plain.state_dict().keys()
    low = torch.float32 if "amp" in name else torch.float16
    assert [layer.weight.dtype for layer in model] == [low, torch.float32, torch.float32, low]


def test_a_repaired_function_keeps_float32():
    assert error(load("mixed-function.pkl")(X), models.overflowing_function) < 1e-5


@pytest.mark.parametrize("name", REPAIRED)
def test_a_repaired_module_deploys_in_its_precision_or_with_its_original_weights(name):
    precision = "amp-fp16" if "amp" in name else "fp16"
    narrow = tk.inference(load(name), backend="eager", precision=precision)
    assert 1e-5 < error(narrow(X), models.overflowing()) < 1e-2
    wide = tk.inference(load(name), backend="eager", precision="fp32")
    assert error(wide(X), models.overflowing()) < 1e-5


def test_a_repair_keeps_its_findings():
    fixed = load("repair.pkl")
    assert (fixed.keep_fp32, fixed.keep_low) == (["1", "2"], [])
    assert fixed.met and fixed.confirmed and repr(fixed) == fixed.message
    assert fixed.rows["status"].tolist() == ["nonfinite", "ok"]
    assert error(fixed.model(X), models.overflowing()) < 1e-2


@pytest.mark.slow
def test_a_repairs_case_sweeps_in_its_precision(tmp_path):
    (row,) = sweep(load("repair.pkl").case, "eager", "fp16", tmp_path / "runs.db").itertuples()
    assert row.status == "ok" and 1e-5 < row.error < 1e-2


def test_a_decorated_repaired_model_keeps_its_casts_and_its_options():
    model = load("decorated-repaired.pt")
    assert error(model(X), models.overflowing()) < 1e-2
    assert tk.inference.compiles(model) == 1
    with pytest.raises(tk.UsageError, match="17"):
        model(models.values(17, 8))
    rows = {"input": ROWS["x"]}
    assert keeps_its_wrapper(model, backend="onnxruntime", precision="fp16", dynamic=rows)
    assert 1e-5 < error(tk.inference.undo(model)(X), models.overflowing()) < 1e-2


@pytest.mark.parametrize("kind", ["module", "function"])
@pytest.mark.parametrize("backend", DECORATIONS)
def test_a_decorated_target_keeps_its_options_and_can_be_undone(backend, kind):
    target, plain = decorated(backend, kind)
    assert tk.inference.compiles(target) == 0
    assert keeps_its_wrapper(target, **DECORATIONS[backend])
    assert error(tk.inference.undo(target)(X), plain) < 1e-5
    other = DECORATIONS[backend] | {"precision": "fp64"}
    assert not keeps_its_wrapper(decorated(backend, kind)[0], **other)


@pytest.mark.parametrize("kind", ["module", "function"])
@pytest.mark.parametrize("backend", RUNNING)
def test_a_decorated_target_runs_in_16_bits_within_its_range(backend, kind):
    target, plain = decorated(backend, kind)
    for x in (X / 3, models.values(16, 8) / 3):
        assert 1e-5 < error(target(x), plain, x) < 3e-2
    assert tk.inference.compiles(target) == 1
    with pytest.raises(tk.UsageError, match="17"):
        target(models.values(17, 8))


@pytest.mark.parametrize("backend", RUNNING)
def test_a_method_that_was_called_compiles_from_its_own_weights(backend):
    instance, plain = load(f"{backend}-method.pkl"), models.filled(models.Block())
    for model in (instance, plain):
        model.norm.weight.data *= 2
    assert error(getattr(instance, backend)(X), plain) < (1e-2 if backend == "eager" else 1e-5)
    assert tk.inference.compiles(instance) == 1


def test_a_method_keeps_its_range():
    with pytest.raises(tk.UsageError, match="17"):
        load("eager-method.pkl").eager(models.values(17, 8))


@pytest.mark.parametrize("name", ["module.pt", "function.pkl", "method.pkl"])
def test_tensorrt_refuses_to_run_on_a_cpu(name):
    target = load(f"tensorrt-{name}")
    with pytest.raises(tk.UsageError, match=REFUSAL):
        getattr(target, "tensorrt", target)(X)


def test_a_module_without_options_still_has_none():
    assert keeps_its_wrapper(load("default-module.pkl"))


@pytest.mark.slow
def test_a_module_without_options_compiles():
    model = load("default-module.pkl")
    assert error(model(X), models.filled(models.Block())) < 1e-5
    assert tk.inference.compiles(model) == 1


def test_a_scan_keeps_its_findings():
    scan = load("scan.pkl")
    assert (scan.ok, scan.asked, scan.ran, scan.failed) == (False, 2, 2, 2)
    (failure,) = scan.failures
    assert (failure.status, failure.count, failure.file.suffix) == ("inaccurate", 2, ".py")
    assert failure.target.startswith("conv_norm_pool") and failure.target in str(scan)


def test_the_sites_of_a_fusion_keep_their_outcome():
    (site,) = load("fusion-sites.pkl")
    assert (site.kind, site.fused, site.reason) == ("layer norm", True, "")
