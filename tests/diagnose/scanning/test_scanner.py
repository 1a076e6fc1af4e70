import json
import math
import os
import signal
from pathlib import Path

import pytest

import toolkit as tk
from tests.analysis.rows import frame, python, refused, row
from tests.diagnose.scanning.faults import Moody, OddSame
from toolkit.cases.targets import resolve
from toolkit.cli import main
from toolkit.diagnose.scanning import Scan

DIE = "lambda x, *_: x if x.is_meta else os.kill(os.getpid(), 15)"
PLANTS = {
    "kernel": f"own = torch.library.Library('aten', 'IMPL'); own.impl('convolution', {DIE}, 'CPU')",
    "call": f"torch.nn.functional.conv3d = {DIE}",
}


@pytest.fixture
def scan(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *args, **options: tk.scan(
        *args, store=tmp_path / "s.db", device="cpu", progress=False, **options
    )


def params(failure):
    (case,) = resolve(failure.target)
    return case._origin.params


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_a_fault_in_same_padding_at_stride_2_on_odd_sizes_is_found_and_shrunk(scan, tmp_path, seed):
    result = scan("conv3d", OddSame(), examples=100, seed=seed)
    (failure,) = result.failures
    assert (failure.status, result.ok) == ("inaccurate", False)
    assert result.passed > result.failed == failure.count and not failure.notes
    smallest = params(failure)
    # One cell, and the shortest kernel that needs a cell of padding before it.
    assert (smallest["shape"], smallest["filters"]) == ((1, 1, 1, 1, 1), 1)
    assert (smallest["padding"], sorted(smallest["stride"])) == ("SAME", [1, 1, 2])
    assert tk.load_case(failure.file).model.weight.numel() <= 3
    assert tk.load_case(failure.file).args[0].shape == (1, 1, 1, 1, 1)
    stored = tk.load(tmp_path / "s.db")
    assert (len(result.rows), len(stored), set(stored["tool"])) == (100, 101, {"scan"})
    assert {path.name for path in tmp_path.iterdir() if "s.db" not in path.name} == {
        failure.file.name
    }


@pytest.mark.slow
def test_each_kind_of_failure_shrinks_to_its_own_smallest(scan):
    result = scan("softmax_linear", Moody(raise_from=7, wrong_from=3), examples=30)
    found = {failure.status: failure for failure in result.failures}
    assert len(result.failures) == 2 and not any(failure.notes for failure in result.failures)
    assert [params(found["error"])[name] for name in ("batch", "hidden")] == [7, 1]
    assert [params(found["inaccurate"])[name] for name in ("batch", "hidden")] == [1, 3]
    assert "IndexError" in found["error"].file.read_text()


@pytest.mark.slow
@pytest.mark.parametrize(("fault", "status"), [("crash_from", "crash"), ("hang_from", "timeout")])
def test_it_outlives_crashes_and_hangs_and_shrinks_only_for_so_long(scan, fault, status):
    result = scan("softmax_linear", Moody(**{fault: 16}), examples=8, timeout=10, shrink_time=0)
    (failure,) = result.failures
    assert (failure.status, len(result.rows)) == (status, 8) and result.passed
    assert params(failure)["batch"] >= 16
    assert ("SIGTERM" in failure.kind) == (status == "crash")
    assert failure.notes == ("Shrinking ran out of time, so a smaller one may fail too.",)


@pytest.mark.slow
@pytest.mark.parametrize("plant", PLANTS)
def test_it_outlives_a_crash_of_eager_itself(tmp_path, plant):
    (tmp_path / "sitecustomize.py").write_text(f"import os, torch\n{PLANTS[plant]}\n")
    call = "scan conv3d -n 1 --shrink-time 0 --device cpu --store s.db --check"
    paths = os.pathsep.join(map(str, [tmp_path, Path(tk.__file__).parents[1]]))
    environment = os.environ | {"PYTHONPATH": paths}
    done = python("-m", "toolkit", *call.split(), cwd=tmp_path, env=environment)
    assert done.returncode == 1 and "SIGTERM" in done.stdout, done.stderr
    files = list(tmp_path.glob("scan_*.py"))
    if plant == "kernel":
        assert python(*files, cwd=tmp_path, env=environment).returncode == -signal.SIGTERM
    else:
        assert not files and "no case file" in done.stdout


@pytest.mark.slow
def test_the_fused_backend_passes_the_fusable_examples_and_refuses_the_rest(scan):
    result = scan("fc_add_layer_norm", backend="fused", examples=40)
    assert result.ok and result.passed >= 15 and 4 <= result.counts["unsupported"] <= 16, result


def test_only_a_real_test_counts_as_run():
    rows = [row(weak_check=True), row(status="ill_conditioned")]
    rows += [refused("b", status=status, message="why") for status in ("built", "unsupported")]
    nothing = Scan("title", 4, frame(*rows).convert_dtypes(), [])
    assert (nothing.ran, nothing.ok) == (0, False)
    assert "0 of 4 examples really ran" in str(nothing) and "no success" in str(nothing)
    assert Scan("title", 5, frame(*rows, row()).convert_dtypes(), []).ok


def test_the_command_fails_its_check_when_nothing_can_run(tmp_path, capfd):
    call = ["scan", "conv_norm_pool", "-b", "fused", "--mode", "train", "-n", "9"]
    assert main([*call, "--store", str(tmp_path / "s.db"), "--format", "json", "--check"]) == 1
    out, err = capfd.readouterr()
    assert [record["status"] for record in json.loads(out)] == ["unsupported"]
    assert "0 of 9 examples really ran" in err and "other 8 were not tried" in err


@pytest.mark.parametrize(
    ("wrong", "complaint"),
    [
        ({"family": "conv"}, "conv3d"),
        ({"family": ["conv3d"]}, "family"),
        ({"backend": ["eager"]}, "backend"),
        ({"precision": "fp17"}, "precision"),
        ({"examples": 0}, "examples"),
        ({"examples": 10**9}, "at most"),
        ({"mode": "back"}, "backward"),
        ({"seed": -1}, "seed"),
        ({"timeout": 0}, "timeout"),
        ({"shrink_time": math.nan}, "shrink_time"),
        ({"output": __file__}, "writable folder"),
    ],
)
def test_a_wrong_call_is_refused_before_anything_is_made(scan, tmp_path, wrong, complaint):
    with pytest.raises(tk.UsageError, match=complaint):
        scan(**{"family": "conv3d"} | wrong)
    assert list(tmp_path.iterdir()) == []
