"""Rows from before format 3 get `repaired` from their names. Later rows never do."""

import contextlib
import shutil
import sqlite3
from pathlib import Path

import pandas as pd
import pytest

import toolkit as tk
from tests.analysis.rows import row, scored, write_store
from toolkit.base.rows import Outcome
from toolkit.store import database
from toolkit.store.exchange import csv_bytes, import_files

NAMES = {"Net (repaired)": True, "Net (repaired) #2": True, "Net (repaired) by hand": False}
SCORE_COLUMNS = [
    *("metric", "examples", "score", "score_drop", "score_drop_low", "score_drop_high"),
    *("baseline", "quantisation", "calibration"),
]
WRITERS = {
    "csv": lambda rows, path: path.write_bytes(csv_bytes(rows)),
    "json": lambda rows, path: rows.to_json(path, orient="records", date_format="iso"),
    "parquet": pd.DataFrame.to_parquet,
}


@pytest.fixture
def old_store(tmp_path):
    path = Path(shutil.copy(Path(__file__).with_name("format-2.db"), tmp_path))
    with contextlib.closing(sqlite3.connect(path)) as connection, connection:
        connection.executemany('UPDATE trials SET "case" = ?2 WHERE id = ?1', enumerate(NAMES, 1))
    return path


def test_an_old_store_reads_the_same_before_and_after_its_upgrade(old_store):
    content, before = old_store.read_bytes(), tk.load(old_store)
    assert before["repaired"].tolist() == list(NAMES.values())
    assert before["format_version"].isna().all()
    assert tk.load(old_store, columns=["repaired"]).equals(before[["repaired"]])
    assert old_store.read_bytes() == content
    database.prepare(old_store)
    assert tk.load(old_store).equals(before)


@pytest.mark.parametrize("suffix", WRITERS)
def test_an_old_export_imports_with_its_repaired_rows_marked(old_store, tmp_path, suffix):
    rows = tk.load(old_store).drop(
        columns=["repaired", "format_version", "traceback", "host", "data_key", *SCORE_COLUMNS]
    )
    WRITERS[suffix](rows, file := tmp_path / f"old.{suffix}")
    assert import_files(tmp_path / "new.db", [file])[0].notes == []
    found = tk.load(tmp_path / "new.db")
    assert found["repaired"].tolist() == list(NAMES.values())
    assert found["format_version"].isna().all()
    if suffix == "parquet":
        assert tk.load(file, columns=["repaired"]).equals(found[["repaired"]])


@pytest.mark.parametrize("suffix", WRITERS)
def test_the_name_of_a_new_row_means_nothing(old_store, tmp_path, suffix):
    named, marked = row(case="Net (repaired)", repaired=False), row(case="Net", repaired=True)
    WRITERS[suffix](tk.load(write_store(old_store, named, marked)), file := tmp_path / suffix)
    import_files(tmp_path / "new.db", [file])
    found = tk.load(tmp_path / "new.db")[-2:]
    assert found[["repaired", "format_version"]].values.tolist() == [[False, 3], [True, 3]]


def test_the_store_of_format_3_has_its_new_columns_filled(tmp_path):
    rows = tk.load(shutil.copy(Path(__file__).with_name("format-3.db"), tmp_path))
    assert rows.loc[rows["repaired"], "tool"].tolist() == ["repair"]
    (traceback,) = rows.loc[rows["status"] == "error", "traceback"]
    assert traceback.startswith("Traceback (most recent call last):\n")
    (split,) = rows[rows["segments"].notna()].to_dict("records")
    assert (split["segments"], split["precision"], split["examples"]) == (2, "int8", 40)
    assert split["score_drop_low"] < split["score_drop"] < split["score_drop_high"]
    assert split["calibration"] and split["quantisation"] and split["baseline"] == "eager fp32"
    assert len(tk.load(tmp_path / "format-3.db", "parts")) >= 3
    assert set(rows["host"]) == {"alpha"} and split["data_key"]


@pytest.mark.parametrize("version", [1, 2])
def test_a_store_of_an_earlier_format_has_no_host(tmp_path, version):
    rows = tk.load(shutil.copy(Path(__file__).with_name(f"format-{version}.db"), tmp_path))
    assert set(rows["host"]) == {""}


@pytest.mark.parametrize("suffix", WRITERS)
def test_two_hosts_rows_of_one_run_and_moment_are_both_imported_once(tmp_path, suffix):
    files = [tmp_path / f"{number}.{suffix}" for number in range(3)]
    for host, file in zip(("alpha", "beta", ""), files, strict=True):
        WRITERS[suffix](tk.load(write_store(file.with_suffix(".db"), row(host=host))), file)
    import_files(tmp_path / "all.db", files * 2)
    found = tk.load(tmp_path / "all.db")[["host", "run_id"]].values.tolist()
    assert found == [["alpha", "run0"], ["beta", "run0~2"]]


@pytest.mark.parametrize("how", ["prepare", "append", "import"])
def test_a_store_of_format_3_that_lacks_the_scores_gains_them(tmp_path, how):
    path, new = write_store(tmp_path / "early.db", row()), scored("a", "int8", drop=0.25)
    with contextlib.closing(sqlite3.connect(path)) as connection, connection:
        for name in SCORE_COLUMNS:
            connection.execute(f"ALTER TABLE trials DROP COLUMN {name}")
    before = tk.load(path)
    assert before["score"].isna().all()
    if how == "import":
        import_files(path, [write_store(tmp_path / "other.db", new)])
    else:
        if how == "prepare":
            database.prepare(path)
            with contextlib.closing(sqlite3.connect(path)) as connection:
                assert database.stored_columns(connection, "trials") >= set(SCORE_COLUMNS)
        database.append(path, Outcome(new))
    after = tk.load(path)
    assert after[:1].equals(before)
    assert after["score_drop"][1] == 0.25
