"""Describing the public surface, in the same way for the release and for today's code."""

import ast
import contextlib
import dataclasses
import inspect
import io
import json
import pkgutil
import re
from pathlib import Path

import toolkit as tk
from tests.release.models import Absent
from toolkit.cli import main

FIXTURES = Path(__file__).with_name("fixtures")
TABLES = ("trials", "outputs", "shapes", "steps", "samples", "residuals", "blame")
ROWS = {"x": tk.ShapeRange(min=(2, 8), opt=(4, 8), max=(16, 8))}
DECORATIONS = {
    "eager": {"backend": "eager", "precision": "bf16", "dynamic": ROWS},
    "inductor": {"backend": "inductor", "fullgraph": True, "precision": "fp16", "dynamic": ROWS},
    "onnxruntime": {
        "backend": "onnxruntime:optimize=basic:opset=20",
        "precision": "fp16",
        "dynamic": ROWS,
    },
    "tensorrt": {
        "backend": "tensorrt:workspace=64MiB:reload=false",
        "precision": "fp16",
        "dynamic": ROWS,
    },
    "fused": {"backend": "fused", "precision": "amp-bf16", "dynamic": ROWS},
}


def released(name):
    return json.loads((FIXTURES / f"{name}.json").read_text())


def signature(target):
    """As Python source, without annotations or private parameters."""
    fields = dataclasses.fields(target) if dataclasses.is_dataclass(target) else ()
    made = {f.name: f.default_factory() for f in fields if callable(f.default_factory)}
    parameters = [
        p.replace(annotation=p.empty, default=_literal(made.get(p.name, p.default)))
        for p in inspect.signature(target).parameters.values()
        if not p.name.startswith("_")
    ]
    return str(inspect.Signature(parameters)).replace("=Ellipsis", "=...")


def _literal(default):
    """`...` stands for a default that has no literal, such as a function or a sentinel."""
    if default is not inspect.Parameter.empty:
        try:
            ast.literal_eval(repr(default))
        except (SyntaxError, ValueError):
            return ...
    return default


def describe(name):
    """A signature, a class constant's value, `attribute` or `module`."""
    parent, _, last = name.rpartition(".")
    owner = pkgutil.resolve_name(parent)
    if any(last in inspect.get_annotations(kind) for kind in getattr(owner, "__mro__", ())):
        if dataclasses.is_dataclass(owner) or not hasattr(owner, last):
            return "attribute"
        if not callable(getattr(owner, last)):
            return f"= {getattr(owner, last)!r}"
    value = getattr(owner, last)
    if inspect.ismodule(value):
        return "module"
    if inspect.isclass(value) and not inspect.isfunction(value.__init__):
        return "()"
    return signature(value) if callable(value) else "attribute"


def incompatibilities(before, now):
    """What would break a caller. New optional parameters break none, after the released ones."""
    if not (before.startswith("(") and now.startswith("(")):
        return [] if before == now else [f"{before} became {now}"]
    (old_order, old), (new_order, new) = _parameters(before), _parameters(now)
    found = [f"{name} changed or is gone" for name in old if new.get(name) != old[name]]
    found += [f"{name} is new and required" for name in new.keys() - old if new[name][1] is None]
    return found + ["the order changed"] * (new_order[: len(old_order)] != old_order)


def _parameters(text):
    """The positional names in order, and every parameter's kind and default."""
    spec = ast.parse(f"def f{text}: pass").body[0].args
    positional = [*spec.posonlyargs, *spec.args]
    defaults = [None] * (len(positional) - len(spec.defaults)) + spec.defaults + spec.kw_defaults
    kinds = ["positional"] * len(spec.posonlyargs) + ["either"] * len(spec.args)
    kinds += ["keyword"] * len(spec.kwonlyargs)
    found = {
        argument.arg: (kind, default and ast.unparse(default))
        for argument, kind, default in zip(
            positional + spec.kwonlyargs, kinds, defaults, strict=True
        )
    }
    found |= {star: (star, "") for star, has in (("*", spec.vararg), ("**", spec.kwarg)) if has}
    return [argument.arg for argument in positional] + ["*"] * bool(spec.vararg), found


def help_text(*command):
    with contextlib.redirect_stdout(io.StringIO()) as text:
        assert main([*command, "--help"]) == 0
    return text.getvalue()


def flags(*command):
    """What `--help` says of each spelling of a flag, and of each argument by its place."""
    found, text = {}, help_text(*command)
    for title, body in re.findall(r"^(Arguments|Options):\n((?: .*\n)+)", text, re.MULTILINE):
        for place, entry in enumerate(re.split(r"\n  (?=\S)", body.strip()), 1):
            head, entry = re.split(r"  |\n", entry)[0], " ".join(entry.split())
            facts = re.findall(r"(?<=\[)(?:required|default: [^];]*)", entry)
            if title == "Arguments":
                found[f"argument {place}"] = ", ".join(facts + ["many"] * ("list[" in head))
                continue
            spellings = re.findall(r"(?<!\S)--?[\w-]+", head)
            kind = "switch" if head.split()[-1] == spellings[-1] else "value"
            for spelling in spellings:
                is_short = not spelling.startswith("--")
                found[spelling] = spellings[-1] if is_short else ", ".join([kind, *facts])
    return found


def keys(title, store):
    """`case_key` and `trial_key` of each trial of one sweep. None of the trials can run."""
    file, tiny = str(FIXTURES / "case_file.py"), "softmax_linear:hidden=4:batch=2"
    targets = [
        "quick",
        "conv3d/same-stride122",
        "conv3d/small@large-mean",
        "conv3d:padding=SAME:stride=1,2,2:kernel=3:shape=1x3x4x8x8",
        "conv3d:kernel=2:shape=2x3x4x4x4:min_shape=1x3x4x4x4:max_shape=4x3x4x8x8",
        "instance_norm:shape=2x3x4x4:affine=false:epsilon=1e-3:return_stats=true",
        "fc_add_layer_norm:shape=2x4:n=1x8:distribution=large-magnitude",
        "conv_norm_pool:shape=1x2x4x4:seed=3",
        *tk.grid("conv3d", shape=(1, 2, 4, 4, 4), kernel=(3, 3, 1), padding=["VALID", (1, 1, 0)]),
        *tk.grid("softmax_linear", hidden=4, batch=2, layer=2, seed=[0, 5]),
        file,
        f"{file}@small-variance",
    ]
    # No CPU has CUDA graphs, and the last two backends do not train.
    with_options = [Absent(level=2), "eager:cuda_graphs=true", "fused:cuda_graphs=true"]
    with_options += ["inductor:mode=max-autotune:cuda_graphs=true"]
    with_options += ["onnxruntime:optimize=basic:opset=22", "tensorrt:workspace=512MiB"]
    precisions = "fp64,fp32,tf32,fp16,bf16,amp-fp16,amp-bf16,o2-fp16,o2-bf16"
    norm = "instance_norm:shape=2x3x4"
    sweeps = {
        "forward": (targets, Absent(), "fp32", {}),
        "precisions": (tiny, Absent(), precisions, {"threads": 2}),
        "stress": ([norm, file], Absent(), "fp16", {"stress": True, "seed": 1, "mode": "backward"}),
        "train": ([norm, file], with_options, "amp-bf16", {"mode": "train", "steps": 2}),
    }
    *what, how = sweeps[title]
    rows = tk.sweep(*what, **how, device="cpu", store=store, progress=False)
    found = {}
    for row in rows.itertuples():
        label = f"{row.case}@{row.distribution} {row.backend} {row.precision}"
        assert label not in found
        found[label] = f"{row.case_key} {row.trial_key}"
    return found
