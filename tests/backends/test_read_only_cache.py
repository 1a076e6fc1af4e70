"""A cache that this user cannot write to, as in a container image."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
ARTIFACTS = """
import sys
from pathlib import Path
from toolkit.backends.cache import cached
from toolkit.backends.inductor.cache import cache_folder

def build(folder):
    (folder / "artifact").write_text("built")

entries = [cached(name, build) for name in sys.argv[1:]]
assert all((entry.folder / "artifact").read_text() == "built" for entry in entries)
(folder := Path(cache_folder(), "ab")).mkdir(parents=True, exist_ok=True)
for name in sys.argv[1:]:
    print((folder / name).exists())
    (folder / name).exists() or (folder / name).write_text("code")
print(*[entry.hit for entry in entries])
"""
INFERENCE = """
import torch
import toolkit as tk

x = torch.linspace(0, 1, 64)
for backend in ("inductor", "onnxruntime"):
    fast = tk.inference(lambda x: x.sin() + 1, backend=backend)
    torch.testing.assert_close(fast(x), x.sin() + 1)
"""


@pytest.fixture
def python(tmp_path):
    """Run Python with its cache in `tmp_path / "home"`, and return what it prints."""
    (tmp_path / "tmp").mkdir()
    home = tmp_path / "home"
    environment = os.environ | {"OPGAUGE_HOME": str(home), "TMPDIR": str(tmp_path / "tmp")}
    del environment["TORCHINDUCTOR_CACHE_DIR"]

    def run(*words, read_only=False):
        prefix = []
        if read_only and os.geteuid() == 0:  # Root ignores permissions until it drops this right.
            prefix = ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-dac_override"]
            if not shutil.which("setpriv") or subprocess.call([*prefix, "true"]):
                pytest.skip("root needs setpriv to obey file permissions")
        if read_only:
            subprocess.check_call(["chmod", "-R", "a-w", home])
            assert subprocess.call([*prefix, "touch", home / "proof"], stderr=subprocess.DEVNULL)
        command = [*prefix, sys.executable, *words]
        return subprocess.check_output(command, env=environment, cwd=ROOT, text=True)

    yield run
    subprocess.call(["chmod", "-R", "u+w", home])


def test_old_entries_hit_and_new_ones_are_built_elsewhere(python):
    assert python("-c", ARTIFACTS, "old").split() == ["False", "False"]
    assert python("-c", ARTIFACTS, "old", "new", read_only=True).split() == ["True", "False"] * 2


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
@pytest.mark.parametrize("warm", [True, False])
def test_inference_works_and_builds_nothing_if_the_cache_is_warm(python, tmp_path, warm):
    (tmp_path / "home").mkdir()
    if warm:
        python("-c", INFERENCE)
    python("-c", INFERENCE, read_only=True)
    built = (
        path for path in (tmp_path / "tmp").glob("opgauge-cache-*/**/*") if not path.is_symlink()
    )
    assert {path.suffix for path in built} & {".so", ".onnx"} == (
        set() if warm else {".so", ".onnx"}
    )


@pytest.mark.slow
def test_a_sweep_hits_it_too(python, tmp_path):
    sweep = ["-m", "toolkit", "sweep", "conv3d/small", "-b", "onnxruntime", "-p", "fp32"]
    sweep += ["--store", tmp_path / "runs.db", "--timing-budget", "0.01", "--format", "json"]
    rows = [json.loads(python(*sweep, read_only=flag))[0] for flag in (False, True)]
    assert [(row["status"], row["cache_hit"]) for row in rows] == [("ok", False), ("ok", True)]
