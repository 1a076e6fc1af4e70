"""The float64 runs follow the dtypes that the model would really have."""

import copy

import pytest
import torch
from torch import nn

import toolkit as tk
from tests.judge.backends import Spoiled
from tests.judge.models import MODELS
from toolkit.base.precisions import PRECISIONS
from toolkit.base.settings import Settings
from toolkit.cases.frozen import FrozenCase
from toolkit.diagnose import mixed_precision
from toolkit.judge.modes import Forward
from toolkit.judge.oracle import Oracle, routine_for
from toolkit.judge.prepared import Reference
from toolkit.judge.shadow import Shadow, unwrapped
from toolkit.model import trees

CPU = torch.device("cpu")
X = torch.randn(4, 6, 8, generator=torch.Generator().manual_seed(0))
# These round to float32 by themselves, or cannot take float64 at all.
NOT_EXACT = {
    "storage",
    "numpy",
    "shared array",
    "numbers",
    "custom op",
    "complex",
    "sparse",
    "encoder",
    "own autocast",
}


def verdict_of(case, precision, mode):
    frozen = FrozenCase.of(case, Settings(mode=mode, steps=2))
    oracle, given = Oracle(frozen, CPU), frozen.input_sets[0]
    observed = routine_for(oracle.prepare(PRECISIONS[precision])).observe(given)
    return oracle.judge(observed, given, PRECISIONS[precision])


def squares(result):
    return trees.flatten(result)[0][0][..., ::3].square().mean()


@pytest.mark.parametrize("name", sorted(MODELS.keys() - NOT_EXACT))
def test_the_reference_equals_a_plain_float64_run(name):
    model = MODELS[name]().eval()
    frozen = FrozenCase.of(tk.Case(model, X))
    found = Forward(Reference(frozen, CPU)).observe(frozen.input_sets[0]).outputs
    with torch.no_grad():
        expected = trees.flatten(model.double()(X.double()))[0]
    torch.testing.assert_close(list(found.values()), expected, rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize(
    ("precision", "mode"), [("fp32", "forward"), ("fp32", "train"), ("bf16", "backward")]
)
@pytest.mark.parametrize("name", MODELS)
def test_eager_passes_with_a_floor_near_its_error(name, precision, mode):
    verdict = verdict_of(tk.Case(MODELS[name](), X, loss=squares), precision, mode)
    assert verdict.status == "ok", verdict.explanation(PRECISIONS[precision])
    output = verdict.findings[0]
    tight = precision == "fp32" and name != "own autocast"
    assert output.relative_floor < (1e-5 if tight else 0.05)


def test_the_model_sees_the_real_dtypes_in_every_run(trial):
    def insists(x, weight):
        product = x @ weight
        wanted = torch.bfloat16 if torch.is_autocast_enabled("cpu") else torch.float32
        assert (x.dtype, product.dtype, (x > 0).div(3).dtype) == (torch.float32, wanted, x.dtype)
        return product

    assert trial(tk.Case(insists, (X, X[0].T)), precision="amp-bf16").row["status"] == "ok"


@pytest.mark.parametrize("precision", ["tf32", "amp-bf16"])
def test_a_row_that_ran_in_float32_gets_its_floor(trial, precision):
    case = tk.Case(nn.LayerNorm(8), X)
    row = trial(case, precision=precision).row
    assert (row["status"], row["emulated"], row["floor"] < 1e-5) == ("ok", True, True)
    assert trial(case, Spoiled(lambda y, _: y * 1.0001), precision).row["status"] == "inaccurate"


def test_a_repaired_model_gets_float32s_floor_in_its_kept_modules(trial):
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh())
    mixed = mixed_precision(tk.Case(model, X), "bf16", keep_fp32=["0", "1"])
    assert trial(tk.Case(mixed, X), precision="bf16").row["floor"] < 1e-5


def test_the_reference_borrows_the_weights_and_never_changes_them(trial):
    model = MODELS["weight write"]()
    before = copy.deepcopy(model.state_dict())
    reference = Reference(FrozenCase.of(tk.Case(model, X)), CPU)
    assert unwrapped(reference.model.stem.weight).data_ptr() == model.stem.weight.data_ptr()
    assert trial(tk.Case(model, X)).row["status"] == "ok"
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_a_fault_in_the_imaginary_part_of_a_gradient_is_caught(trial):
    def without_imaginary_gradient(y, calls):
        return torch.complex(y.real, y.imag.detach())

    case = tk.Case(lambda x: torch.fft.fft(x), X)
    assert trial(case, mode="backward").row["status"] == "ok"
    spoiled = trial(case, Spoiled(without_imaginary_gradient), mode="backward")
    assert spoiled.row["status"] == "inaccurate"


def test_a_range_costs_one_noisy_run_for_each_other_shape(trial, monkeypatch):
    runs, observe = [], Forward.observe

    def counting(self, *args):
        runs.append(type(self.prepared).__name__)
        return observe(self, *args)

    monkeypatch.setattr(Forward, "observe", counting)
    span = tk.ShapeRange((1, 2, 8), (4, 6, 8), (9, 30, 8))
    outcome = trial(tk.Case(nn.Linear(8, 8), X, dynamic={"input": span}))
    others = len(outcome.details["shapes"]) - 1
    assert (runs.count("Reference"), runs.count("Simulation")) == (3 + others, 3 + others)


def test_dtypes_that_a_model_refuses_are_not_blamed_on_the_simulation(trial):
    case = tk.Case(lambda x: torch.linalg.lstsq(x.float(), x).solution, X)
    row = trial(case, precision="bf16").row
    assert (row["status"], row["stage"]) == ("error", "run")


def test_a_shadow_hides_no_attribute_of_a_tensor_by_accident():
    own = {*vars(Shadow), *vars(Shadow(X, torch.float32))}
    hidden = {name for name in own if hasattr(torch.Tensor, name) and not name.startswith("__")}
    assert hidden == {"data", "data_ptr", "numpy", "tolist", "untyped_storage"}


def test_a_model_that_refuses_a_dtype_is_still_judged_under_a_backend_that_takes_it(trial):
    def picky(x):
        assert x.dtype != torch.float16, "no half here"
        return x.sin().exp()

    class Rewritten(tk.backends.Backend):
        name, scale = "rewritten", 1.0

        def compile(self, program):
            return tk.backends.Compiled(lambda x: x.sin().exp() * self.scale)

    case = tk.Case(picky, X)
    eager = trial(case, precision="fp16").row
    assert (eager["status"], eager["stage"]) == ("error", "run")
    assert "no half here" in eager["message"]
    assert trial(case, Rewritten(), "fp16").row["status"] == "ok"
    Rewritten.scale = 1.01
    assert trial(case, Rewritten(), "fp16").row["status"] == "inaccurate"
