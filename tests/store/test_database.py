import contextlib
import math
import os
import shutil
import sqlite3
from datetime import UTC, datetime
from pathlib import Path

import pandas as pd
import pytest

import toolkit as tk
from tests.analysis.rows import python
from toolkit.base.rows import Outcome
from toolkit.store import database
from toolkit.store.schema import DETAILS, TRIALS


@pytest.fixture
def store(tmp_path):
    path = tmp_path / "new folder" / "runs ?#%.db"
    database.prepare(path)
    return path


def outcome(key, details=None, **row):
    row = {"run_id": "r", "trial_key": key, "created_at": datetime.now(UTC), **row}
    return Outcome(row, details or {})


def test_columns_keep_their_types_whether_empty_or_full(store):
    empty = tk.load(store)
    database.append(
        store, outcome("a", error=math.inf, seed=3, emulated=True, params={"n": (1, 2)})
    )
    database.append(store, outcome("b"))
    df = tk.load(store)
    assert list(df) == list(TRIALS)
    assert df.dtypes.equals(empty.dtypes)
    assert [str(df[c].dtype) for c in ("error", "seed", "emulated")] == [
        "float64",
        "Int64",
        "boolean",
    ]
    assert df.loc[0, ["error", "seed", "params"]].tolist() == [math.inf, 3, '{"n": [1, 2]}']
    assert df.loc[1, ["error", "seed", "emulated"]].isna().all()


@pytest.mark.parametrize("name", ["'); DROP TABLE trials; --", "007", "名前 \n =1+1"])
def test_text_stays_text(store, name):
    database.append(store, outcome("a", case=name))
    assert tk.load(store)["case"].tolist() == [name]


def test_a_row_and_its_details_are_committed_together_or_not_at_all(store):
    good = outcome("a", {"steps": [{"step": 1, "loss": 0.5}]}, case="c")
    bad = outcome("b", {"steps": [{"step": "x"}]})
    database.append(store, good)
    with pytest.raises(ValueError, match="invalid literal"):
        database.append(store, bad)
    assert tk.load(store)["trial_key"].tolist() == ["a"]
    assert tk.load(store, "steps")[["case", "step", "loss"]].values.tolist() == [["c", 1, 0.5]]


def test_chosen_columns_and_trials_are_that_part_of_the_whole(store):
    for run, key in [("r", "a"), ("r", "b"), ("s", "a")]:
        details = {"steps": [{"step": 2}, {"step": 1}]}
        database.append(store, outcome(key, details, run_id=run, case=run + key, error=0.1))
    assert tk.load(store, columns=["error", "case"]).equals(tk.load(store)[["error", "case"]])
    assert tk.load(store, trial_key="a")["case"].tolist() == ["ra", "sa"]
    steps = tk.load(store, "steps", run_id="s", trial_key="a", columns=["step", "case"])
    assert steps.values.tolist() == [[2, "sa"], [1, "sa"]]
    assert tk.load(store, run_id="' OR 1 --").empty
    with pytest.raises(tk.UsageError, match="did you mean 'speedup'"):
        tk.load(store, columns=["speed_up"])


def test_a_large_store_loads_as_sqlite_itself_reads_it(store):
    """Whole columns are fetched as joined text, which gaps and odd values must not shift."""
    names = ["id", "case", "message", "seed", "emulated", "error"]
    texts = [None, "", "größe", "a\0b"]
    rows = [
        (n * 3, texts[n % 4], "a\x1fb" * (n == 2500), [None, -n, 2**62][n % 3], n % 2, n / 7)
        for n in range(3000)
    ]
    with database.writing(store) as connection:
        database.insert(connection, "trials", names, rows)
    found = tk.load(store, columns=names[1:]).astype(object).replace({pd.NA: None})
    assert found.values.tolist() == [[case or "", *rest] for _, case, *rest in rows]


def test_one_trials_details_cost_the_same_in_a_store_a_hundred_times_larger(tmp_path, monkeypatch):
    steps, connect = [], sqlite3.connect

    def counting(*arguments, **options):
        connection = connect(*arguments, **options)
        connection.set_progress_handler(lambda: steps.append(1), 1)
        return connection

    def cost(count):
        with database.writing(path := tmp_path / f"{count}.db") as connection:
            keys = [(n, "r", f"k{n}") for n in range(count)]
            database.insert(connection, "trials", ["id", "run_id", "trial_key"], keys)
            database.insert(connection, "steps", ["trial_id"], [[n] for n in range(count)])
        steps.clear()
        assert len(tk.load(path, "steps", run_id="r", trial_key="k7")) == 1
        return len(steps)

    monkeypatch.setattr(sqlite3, "connect", counting)
    assert cost(1000) < 1.1 * cost(10)


def test_a_loaded_frame_can_be_edited(store):
    database.append(store, outcome("a", error=0.5, seed=1, emulated=True))
    df = tk.load(store)
    changes = {"error": 1.0, "seed": 2, "emulated": False, "created_at": datetime.now(UTC)}
    for name, value in changes.items():
        df.loc[0, name] = value
    assert df.loc[0, list(changes)].to_dict() == changes


def test_the_revision_changes_with_every_row_and_with_nothing_else(store):
    seen = [database.revision(store.with_name("absent.db")), database.revision(store)]
    for key in "abc":
        before = store.stat()
        database.append(store, outcome(key))
        os.utime(store, ns=(before.st_atime_ns, before.st_mtime_ns))  # As on a coarse clock.
        seen.append(database.revision(store))
    assert len(set(seen)) == 5
    database.prepare(store)
    tk.load(store)
    assert database.revision(store) == seen[-1]


def test_writing_a_store_and_offering_the_commands_need_no_pandas():
    modules = "toolkit.store.database, toolkit.cli, toolkit.store.recorded"
    done = python("-c", f"import sys, {modules}; assert 'pandas' not in sys.modules")
    assert done.returncode == 0, done.stderr


def test_loading_a_missing_store_creates_nothing(tmp_path):
    with pytest.raises(tk.UsageError, match="no store"):
        tk.load(tmp_path / "typo.db")
    assert not list(tmp_path.iterdir())


def test_a_store_of_format_1_opens_whole_and_takes_more_rows(tmp_path):
    """The file was written by a real sweep. It must open in every later release."""
    path = Path(shutil.copy(Path(__file__).with_name("format-1.db"), tmp_path))
    df = tk.load(path)
    assert df["status"].tolist() == ["ok", "unsupported"]
    assert 0 < df.loc[0, "error"] < 1
    before = {table: tk.load(path, table) for table in ("trials", *DETAILS)}
    assert all(len(before[table]) for table in ("outputs", "shapes", "steps", "samples"))
    assert path.read_bytes() == Path(__file__).with_name("format-1.db").read_bytes()
    database.prepare(path)
    assert all(tk.load(path, table).equals(rows) for table, rows in before.items())
    database.append(path, outcome("new", {"blame": [{"module": "conv"}]}, tool="explain"))
    assert tk.load(path)["tool"].tolist() == ["", "", "explain"]
    assert tk.load(path, "blame")["module"].tolist() == ["conv"]


@pytest.mark.parametrize("version", [2, 3])
def test_a_store_of_a_later_format_opens_whole_and_takes_more_rows(tmp_path, version):
    """Real runs wrote the files. They must open in every later release."""
    original = Path(__file__).with_name(f"format-{version}.db")
    path = Path(shutil.copy(original, tmp_path))
    with contextlib.closing(sqlite3.connect(f"{original.as_uri()}?immutable=1", uri=True)) as file:
        assert file.execute("PRAGMA user_version").fetchone() == (version,)
        tables = ("trials", "outputs", "shapes", "steps", "samples", "residuals", "blame")
        stored = {table: pd.read_sql(f"SELECT * FROM {table}", file) for table in tables}
    database.prepare(path)
    for table, rows in stored.items():
        assert len(rows)
        loaded = tk.load(path, table)
        for name in rows.columns.difference(["id", "trial_id", "created_at"]):
            given = rows[name].dropna()
            assert loaded[name][given.index].tolist() == given.tolist()
    database.append(path, outcome("new", tool="scan"))
    assert tk.load(path)["tool"].tolist() == [*stored["trials"]["tool"], "scan"]
    assert set(tk.load(path)["tool"]) >= {"sweep", "explain"}
