import math
import shutil
import sqlite3
from datetime import UTC, datetime
from pathlib import Path

import pytest

import toolkit as tk
from toolkit.store import database
from toolkit.store.schema import DETAILS, TRIALS, Outcome


@pytest.fixture
def store(tmp_path):
    path = tmp_path / "new folder" / "runs ?#%.db"
    database.prepare(path)
    return path


def outcome(key, **row):
    return Outcome({"run_id": "r", "trial_key": key, "created_at": datetime.now(UTC), **row})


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
    good, bad = outcome("a", case="c"), outcome("b")
    good.details, bad.details = {"steps": [{"step": 1, "loss": 0.5}]}, {"steps": [{"step": "x"}]}
    database.append(store, good)
    with pytest.raises(ValueError, match="invalid literal"):
        database.append(store, bad)
    assert tk.load(store)["trial_key"].tolist() == ["a"]
    assert tk.load(store, "steps")[["case", "step", "loss"]].values.tolist() == [["c", 1, 0.5]]


@pytest.mark.parametrize(
    ("script", "complaint"),
    [
        (None, "not a database"),
        ("CREATE TABLE mine (a)", "another program's"),
        (f"PRAGMA application_id = {0x6F706761}; PRAGMA user_version = 99", "upgrade opgauge"),
    ],
)
def test_a_file_that_is_no_store_of_this_format_is_refused_and_untouched(
    tmp_path, script, complaint
):
    path = tmp_path / "theirs.db"
    if script:
        connection = sqlite3.connect(path)
        connection.executescript(script)
        connection.close()
    else:
        path.write_text("case,error\n" * 100)
    before = path.read_bytes()
    for use in (database.prepare, tk.load):
        with pytest.raises(tk.UsageError, match=complaint):
            use(path)
    assert path.read_bytes() == before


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
    new = outcome("new", tool="explain")
    new.details = {"blame": [{"module": "conv"}]}
    database.append(path, new)
    assert tk.load(path)["tool"].tolist() == ["", "", "explain"]
    assert tk.load(path, "blame")["module"].tolist() == ["conv"]
