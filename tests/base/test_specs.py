"""The same text means the same value on the command line, in a sweep file and in the form."""

import json
from dataclasses import dataclass

import pytest

from toolkit.backends import registry
from toolkit.backends.eager import Eager
from toolkit.base.specs import exact_text, parse_value
from toolkit.cases.catalog import family_module
from toolkit.cases.targets import resolve
from toolkit.jobs.survey import describe_family
from toolkit.runner.sweep_file.reader import read_sweep_file


@dataclass(frozen=True)
class Tiled(Eager):
    name = "tiled"
    tile: tuple[int, ...] = (8, 8)
    block: int | tuple[int, ...] = (8, 8)
    scale: float = 1
    folder: str = ""


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("addend_shape", "128", (128,)),
        ("addend_shape", " 128 X 256 ", (128, 256)),
        ("addend_shape", "[128, 256]", (128, 256)),
        ("addend_shape", "None", None),
        ("addend_shape", "", None),
        ("n", "16", 16),
        ("n", "1,16", (1, 16)),
        ("epsilon", "1", 1),
        ("epsilon", "1e-3", 0.001),
        ("activation", "relu", "relu"),
        ("activation", "'relu'", "relu"),
        ("activation", "", ""),
        ("return_stats", " TRUE", True),
    ],
)
def test_a_familys_parameter_reads_alike_everywhere(tmp_path, name, text, value):
    family = "fc_add_layer_norm"
    axis = ":axis=0" if value == (128,) else ""
    (case,) = resolve(f"{family}:{name}={text}{axis}")
    file = tmp_path / "sweep.toml"
    file.write_text(f'[[grid]]\nfamily = "{family}"\n{name} = {json.dumps(text)}')
    (grid,) = read_sweep_file(file).targets
    (field,) = [p for p in describe_family(family_module(family)).parameters if p.name == name]
    found = [case._origin.params[name], grid.params[name], field.read(text)]
    assert list(map(repr, found)) == [repr(value)] * 3


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [("tile", "4", (4,)), ("block", "4", 4), ("scale", "0.5", 0.5), ("folder", "2024", "2024")],
)
def test_an_option_is_read_by_what_it_takes(monkeypatch, name, text, value):
    monkeypatch.setattr(registry, "_load", lambda name: Tiled)
    assert getattr(registry.find_backend(f"tiled:{name}={text}"), name) == value


@pytest.mark.parametrize(
    "value", [None, True, 3, 1e-7, "SAME", (), (4,), (0, 1), (-1, 2), (0.5, 0.25), ("a", "b")]
)
def test_a_value_reads_back_from_its_text(value):
    assert repr(parse_value(exact_text(value))) == repr(value)
