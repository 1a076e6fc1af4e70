"""Writes `fixtures/`. Run it on the release's commit, b579f24, and never on later code.

Copy this folder into a checkout of that commit, and from its root run:

    python -m tests.release.make_fixtures [names flags keys store saved]

If a test of this folder fails, mend the code: the fixtures are what users already have.
"""

import contextlib
import importlib
import inspect
import json
import os
import pickle
import pkgutil
import re
import sqlite3
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

import toolkit as tk
from tests.release import models, surface
from tests.release.surface import DECORATIONS, FIXTURES, ROWS
from toolkit.diagnose import mixed_precision
from toolkit.fusion import fuse

RELEASE = "b579f24"
# Public, though no `__all__` has them.
DOCUMENTED = [
    "toolkit.__version__",
    "toolkit.errors.UsageError",
    "toolkit.inference.compiles",
    "toolkit.inference.refresh",
    "toolkit.inference.undo",
    "toolkit.plots.report.html_report",
]


def write(name, data):
    (FIXTURES / name).write_text(json.dumps(data, indent=1) + "\n")


def names():
    found = pkgutil.walk_packages(tk.__path__, "toolkit.")
    packages = [tk, *(importlib.import_module(each.name) for each in found if each.ispkg)]
    exported = [f"{p.__name__}.{name}" for p in packages for name in getattr(p, "__all__", ())]
    members, bases = [], {}
    for name in exported:
        if inspect.isclass(kind := pkgutil.resolve_name(name)):
            own = [c for c in kind.__mro__ if c.__module__.startswith("toolkit.")]
            held = {key for c in own for key in [*vars(c), *inspect.get_annotations(c)]}
            members += [f"{name}.{key}" for key in sorted(held) if not key.startswith("_")]
            if (base := next(c for c in kind.__mro__ if c not in own)) is not object:
                bases[name] = f"{base.__module__}.{base.__name__}"
    described = {name: surface.describe(name) for name in sorted(exported + members + DOCUMENTED)}
    exports = {p.__name__: " ".join(p.__all__) for p in packages if hasattr(p, "__all__")}
    write("names.json", {"__all__": exports, "bases": bases, "names": described})


def flags():
    commands = re.findall(r"^  (\w+)", surface.help_text().split("Commands:")[1], re.MULTILINE)
    write("flags.json", {name: surface.flags(*name.split()) for name in ["", *commands]})


def keys():
    titles = ("forward", "precisions", "stress", "train")
    write("keys.json", {title: surface.keys(title, "keys.db") for title in titles})


def store():
    how = {"device": "cpu", "timing_budget": 1e-3, "run_id": "release", "progress": False}
    rows = tk.sweep(models.stored_cases(), "eager", "fp32", store="rows.db", **how)
    (path := FIXTURES / "case-rows.db").unlink(missing_ok=True)
    with contextlib.closing(sqlite3.connect("rows.db")) as connection:
        connection.execute("PRAGMA page_size = 1024")
        connection.execute("VACUUM INTO ?", (str(path),))
    columns = {table: " ".join(tk.load("rows.db", table)) for table in surface.TABLES}
    write("columns.json", columns | {"compare": " ".join(tk.compare(rows, rows))})


def save(name, value):
    if name.endswith(".pt"):
        torch.save(value, FIXTURES / name)
    else:
        (FIXTURES / name).write_bytes(pickle.dumps(value))


def saved():
    x = models.values(4, 8)
    block = models.filled(models.Block())
    save("case.pkl", tk.Case(block, (x,), name="saved", dynamic=ROWS, loss=models.squared))
    grids = [
        tk.grid("conv3d", shape=(1, 2, 4, 4, 4), filters=2, kernel=3, max_shape=(4, 2, 4, 4, 4)),
        tk.grid("instance_norm", shape=(2, 3, 4)),
        tk.grid("fc_add_layer_norm", shape=(2, 4), n=8),
        tk.grid("conv_norm_pool", shape=(1, 2, 4, 4)),
        tk.grid("softmax_linear", hidden=4, batch=2, layer=[1, 2]),
    ]
    cases = [case for grid in grids for case in grid]
    with torch.no_grad():
        results = [case.model(*case.args, **case.kwargs) for case in cases]
    save("grid.pkl", {"cases": cases, "results": results})
    rows = tk.sweep(cases, "eager", "fp32", device="cpu", timing_budget=1e-3, progress=False)
    write("grid-keys.json", dict(zip(rows["target"], rows["trial_key"], strict=True)))

    case = tk.Case(models.overflowing(), (x,), name="overflowing")
    fixed = tk.repair(case, "fp16", 1e-2, device="cpu", timing_budget=1e-3, progress=False)
    save("repair.pkl", fixed)
    save("repaired.pt", fixed.model)
    save("mixed-module.pkl", mixed_precision(case, "fp16", keep_fp32=["1", "2"]))
    save("mixed-amp.pkl", mixed_precision(case, "amp-fp16", keep_fp32=["(root)"], keep_low=["0"]))
    function = tk.Case(models.overflowing_function, (x,))
    save("mixed-function.pkl", mixed_precision(function, "fp16", keep_fp32=["(root)"]))
    rows = {"input": ROWS["x"]}
    fast = tk.inference(fixed.model, backend="onnxruntime", precision="fp16", dynamic=rows)
    fast(x)
    save("decorated-repaired.pt", fast)

    for backend, options in DECORATIONS.items():
        module = tk.inference(models.filled(models.Block()), **options)
        function = tk.inference(models.block, **options)
        instance = models.filled(models.Methods())
        for call in (module, function, getattr(instance, backend)):
            with contextlib.suppress(*[tk.UsageError] * (backend == "tensorrt")):
                call(x)
        save(f"{backend}-module.pt", module)
        save(f"{backend}-function.pkl", function)
        save(f"{backend}-method.pkl", instance)
    save("default-module.pkl", tk.inference(models.filled(models.Block())))

    scan = tk.scan("conv_norm_pool", models.Wrong(), examples=2, shrink_time=1, progress=False)
    save("scan.pkl", scan)
    # A scan's case file stands alone, so no change to the package can break one.
    assert not re.search(r"(from|import) toolkit", scan.failures[0].file.read_text())
    # A whole `Fusion` does not pickle, since torch's exported module holds a lambda.
    save("fusion-sites.pkl", fuse(torch.export.export(block, (x,))).sites)


if __name__ == "__main__":
    root = Path(tk.__file__).parents[1]
    commit = subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=root, text=True)
    if not commit.startswith(RELEASE):
        sys.exit(f"{root} is not at {RELEASE}: run this in a checkout of the release.")
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        os.environ["OPGAUGE_HOME"] = folder
        for step in (names, flags, keys, store, saved):
            if step.__name__ in sys.argv[1:] or not sys.argv[1:]:
                step()
