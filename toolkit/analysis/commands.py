"""Writes the command that repeats a trial, and the Python that deploys its choice."""

import json
import shlex
from pathlib import Path
from typing import Any

import pandas as pd

from toolkit.analysis.wording import Row, backend_label, json_value, precision_of
from toolkit.base.home import default_store
from toolkit.base.settings import DEFAULTS
from toolkit.base.specs import exact_spec

_NOT_PARAMETERS = ("inputs", "dynamic", "steps", "lr")
_RANGE_ENDS = ("min", "opt", "max")


def target(row: Row) -> str:
    """Return the text that names the row's case on the command line, or an empty string."""
    # Format 1 recorded neither the tool nor the target, so its targets are rebuilt below.
    if row["target"] or row["tool"] or row["family"] in ("", "custom"):
        return str(row["target"])
    params, distribution = json_value(row["params"], dict), row["distribution"]
    if row["family"] == "file":
        name = str(params.get("file", ""))
        return name and name + f"@{distribution}" * (distribution != "given")
    own = {key: value for key, value in params.items() if key not in _NOT_PARAMETERS}
    if distribution == "small-activations":  # This is a stress variant, not a parameter.
        return f"{exact_spec(row['family'], own)}@{distribution}"
    return exact_spec(row["family"], own | {"distribution": distribution})


def repeat_command(row: Row, store: Path | None = None) -> str:
    """Return the shell command that repeats the trial into `store`. It is empty without a `target`.

    The target has the case's data, metric and reference in it.
    """
    if not (named := target(row)):
        return ""
    params, settings = json_value(row["params"], dict), json_value(row["settings"], dict)
    values = {name: row[name] for name in ("mode", "seed", "threads", "device")}
    values |= {name: params.get(name) for name in ("steps", "lr") if row["mode"] == "train"}
    values |= {name: settings.get(name) for name in ("rtol", "atol", "timeout", "timing_budget")}
    words = ["-b", backend_label(row), "-p", row["precision"]]
    for name, value in values.items():
        if pd.notna(value) is True and value not in ("", DEFAULTS.get(name)):
            words += [f"--{name.replace('_', '-')}", str(value)]
    # An export takes no new rows.
    if store and store != default_store() and store.suffix.lower() != ".parquet":
        words += ["--store", str(store)]
    words = [*words, "--", named] if named.startswith("-") else [named, *words]
    return shlex.join(["opgauge", "sweep", *words])


def deploy_line(row: Row, separator: str = "\n") -> str:
    """Return the Python that runs a model as an `ok` forward trial did, or an empty string.

    It stands alone, unless the case was a Python object. A comment then says what it needs.
    """
    if row["status"] != "ok" or row["mode"] != "forward":
        return ""
    if row["repaired"] and row["tool"] == "tune":  # Its row does not say which modules were kept.
        return "model = tuned.model  # if this row is the choice of `tuned = tk.tune(...)`"
    repair = json_value(row["params"], dict).get("repair")
    repair = repair if row["repaired"] and isinstance(repair, dict) else {}
    # A repaired model brings its calibration with it.
    calibrates = bool((p := precision_of(row)) and p.calibrator and not row["repaired"])
    lines, model = ["import toolkit as tk"], "case.model"
    lines += ["from toolkit.diagnose import mixed_precision"] * bool(repair)
    given = "  # `case` is the tk.Case that you measured"
    if named := str(repair.get("of", "")) if row["repaired"] else target(row):
        seed = f", seed={row['seed']}" if pd.notna(row["seed"]) and row["seed"] else ""
        lines.append(f"case = tk.load_case({_quoted(named)}{seed})")
        given = ""
    elif row["repaired"] and not repair:  # An older row does not say which modules were kept.
        model, given = "fixed.model", "  # `fixed` is what tk.repair returned"
    elif not (repair or calibrates):
        model, given = "model", "  # `model` is the one that you measured"
    if repair:
        kept = (f"{name}={repair[name]!r}" for name in ("keep_fp32", "keep_low") if name in repair)
        precision = _quoted(str(repair.get("precision")))
        lines.append(f"model = mixed_precision(case, {precision}, {', '.join(kept)})")
        model = "model"
    if named and row["device"].startswith("cuda"):
        model += ".cuda()"
    lines.append(f"model = tk.inference({model}, {_inference_options(row, calibrates)}){given}")
    return separator.join(lines)


def _inference_options(row: Row, calibrates: bool) -> str:
    options = json_value(row["options"], dict)
    # A value with a colon does not fit in `name:key=value`, so it becomes a keyword argument.
    keywords = {key: value for key, value in options.items() if ":" in str(value)}
    spec = exact_spec(row["backend"], {k: v for k, v in options.items() if k not in keywords})
    arguments = [f"backend={_quoted(spec)}", f"precision={_quoted(row['precision'])}"]
    for key, value in keywords.items():
        arguments.append(f"{key}={value!r}" if key.isidentifier() else f"**{ {key: value}!r}")
    arguments += ["calibration=case"] * calibrates
    ranges = json_value(row["params"], dict).get("dynamic")
    if ranges and isinstance(ranges, dict):
        spans = (f"{_quoted(name)}: {_shape_range(span)}" for name, span in ranges.items())
        arguments.append(f"dynamic={{{', '.join(spans)}}}")
    return ", ".join(arguments)


def _shape_range(span: Any) -> str:
    ends = {end: span.get(end) for end in _RANGE_ENDS} if isinstance(span, dict) else {}
    shapes = (f"{end}={tuple(sizes)!r}" for end, sizes in ends.items() if isinstance(sizes, list))
    return f"tk.ShapeRange({', '.join(shapes)})"


def _quoted(text: str) -> str:
    return json.dumps(text) if text.isascii() else repr(text)
