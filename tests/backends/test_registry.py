import os

import pytest
import torch

import toolkit as tk
from toolkit.backends.contract import Traits, option_choices
from toolkit.backends.eager import Eager
from toolkit.backends.registry import find_backend, shared_caches

CPU = torch.device("cpu")

PLUG_IN = """
from dataclasses import dataclass
from toolkit.backends import Backend, Compiled

@dataclass(frozen=True)
class Offset(Backend):
    name = "offset"
    by: float = 0.0

    def compile(self, program):
        return Compiled(lambda *args: program.module(*args) + self.by)
"""


@pytest.fixture
def installed(tmp_path, monkeypatch):
    (tmp_path / "offset_plug_in.py").write_text(PLUG_IN)
    info = tmp_path / "offset-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: offset\nVersion: 1.0\n")
    entries = "[opgauge.backends]\noffset = offset_plug_in:Offset\nbroken = gone:Backend\n"
    (info / "entry_points.txt").write_text(entries)
    monkeypatch.syspath_prepend(tmp_path)


def test_a_plug_in_is_swept_with_its_options(installed, tmp_path):
    case = tk.Case(torch.sin, torch.randn(32))
    df = tk.sweep(
        case, "offset,offset:by=0.01", "fp32", store=tmp_path / "r.db", timing_budget=0.01
    )
    assert df["status"].tolist() == ["ok", "inaccurate"]
    assert df["options"].tolist() == ["{}", '{"by": 0.01}']


def test_a_broken_plug_in_stops_only_itself(installed):
    with pytest.raises(tk.UsageError, match="repair or uninstall"):
        find_backend("broken")
    assert find_backend("eager").name == "eager"


def test_an_option_at_its_default_is_no_option():
    assert find_backend("inductor:mode=default").options == {}
    assert find_backend("tensorrt:workspace=1GiB").options == {}
    assert find_backend("tensorrt:workspace=2MiB").options == {"workspace": 2**21}


@pytest.mark.parametrize(
    ("spec", "complaint"),
    [
        ("indcutor", "did you mean 'inductor'"),
        ("inductor:mod=default", "did you mean 'mode'"),
        ("inductor:mode=max-autotun", "did you mean 'max-autotune'"),
        ("inductor:fullgraph=yes", "true or false"),
        ("eager:fast=1", "cuda_graphs"),
        ("tensorrt:workspace=lots", "512MiB"),
        ("onnxruntime:opset=9", "at least 18"),
    ],
)
def test_a_wrong_backend_says_why(spec, complaint):
    with pytest.raises(tk.UsageError, match=complaint):
        find_backend(spec)


def test_a_subclass_inherits_no_promise_of_its_parent():
    class Changed(Eager):
        pass

    assert Eager().traits(CPU) == Traits(True, follows_python=True, fresh_results=True)
    assert Changed().traits(CPU) == Traits(live_weights=True)
    assert not Changed().runs_eagerly
    assert not Changed().is_baseline


def test_only_eager_without_options_is_the_baseline():
    backends = [find_backend(spec) for spec in ("eager", "eager:cuda_graphs=true", "inductor")]
    assert [backend.is_baseline for backend in backends] == [True, False, False]
    assert [backend.runs_eagerly for backend in backends] == [True, True, False]


@pytest.mark.parametrize(("name", "option"), [("inductor", "mode"), ("onnxruntime", "optimize")])
def test_every_declared_choice_is_accepted(name, option):
    choices = option_choices(type(find_backend(name)))
    assert list(choices) == [option]
    assert len({find_backend(name, **{option: value}) for value in choices[option]}) == 4


def test_the_shared_caches_leave_the_environment_as_it_was(monkeypatch, tmp_path):
    monkeypatch.setenv("OPGAUGE_HOME", str(tmp_path))
    monkeypatch.delenv("TORCHINDUCTOR_CACHE_DIR", raising=False)
    with shared_caches():
        assert os.environ["TORCHINDUCTOR_CACHE_DIR"] == str(tmp_path / "cache" / "inductor")
    assert "TORCHINDUCTOR_CACHE_DIR" not in os.environ
