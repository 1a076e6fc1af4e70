"""Rows stored by the release keep their columns, and pair with today's."""

import json
import sys

import pytest

import toolkit as tk
from tests.release import models
from tests.release.surface import TABLES, keys, released

COLUMNS = {table: set(names.split()) for table, names in released("columns").items()}


@pytest.mark.parametrize(
    "sweep",
    [
        "forward",
        "train",
        *(pytest.param(s, marks=pytest.mark.slow) for s in ("precisions", "stress")),
    ],
)
def test_families_and_case_files_keep_their_keys(sweep, tmp_path):
    assert keys(sweep, tmp_path / "runs.db") == released("keys")[sweep]


@pytest.fixture(scope="module")
def new_store(tmp_path_factory):
    store = tmp_path_factory.mktemp("rows") / "runs.db"
    how = {"device": "cpu", "timing_budget": 1e-3, "progress": False}
    tk.sweep(models.stored_cases(), "eager", "fp32", store=store, **how)
    return store


@pytest.mark.parametrize("table", TABLES)
def test_a_table_has_the_released_columns(table, released_store, new_store):
    assert COLUMNS[table] - set(tk.load(released_store, table)) == set()
    assert COLUMNS[table] - set(tk.load(new_store, table)) == set()


def test_a_comparison_has_the_released_columns(released_store):
    assert COLUMNS["compare"] - set(tk.compare(released_store, released_store)) == set()


@pytest.mark.parametrize("case", ["library", "module", "function"])
def test_stored_rows_of_a_case_object_pair_with_a_new_sweep(case, released_store, new_store):
    python = json.loads(tk.load(released_store)["versions"][0])["python"]
    if case != "library" and not python.startswith("{}.{}.".format(*sys.version_info)):
        pytest.skip(f"the stored key hashes the bytecode of Python {python}")
    changes = tk.compare(released_store, new_store)
    own = changes.loc[changes["case"] == case, ["status_old", "status_new", "status_change"]]
    assert own.to_numpy().tolist() == [["ok", "ok", "same"]]
