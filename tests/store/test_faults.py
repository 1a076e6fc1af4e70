"""What can happen to a store: company, a kill, a full disk, missing rights, damage."""

import contextlib
import os
import shutil
import sqlite3
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import toolkit as tk
from tests.analysis.rows import ROOT, python, row, write_store
from toolkit.base.rows import Outcome
from toolkit.store import connection, database
from toolkit.store.exchange import export_file, import_files

FORMAT_1 = Path(__file__).with_name("format-1.db")
NOBODY = 65534
WRITER = """
import os, pathlib, resource, sys
from toolkit.base.errors import UsageError
from toolkit.store import database
from toolkit.base.rows import Outcome

store = pathlib.Path(sys.argv[1])

def add(run, key, steps=3, **row):
    records = [{"step": n} for n in range(steps)]
    database.append(store, Outcome({"run_id": run, "trial_key": key, **row}, {"steps": records}))
"""


@pytest.fixture
def store(tmp_path):
    return write_store(tmp_path / "runs.db", row())


def refusals(path):
    """The messages of reading, of starting a sweep, and of importing into it."""
    messages = []
    for use in (tk.load, database.prepare, lambda path: import_files(path, [FORMAT_1])):
        with pytest.raises(tk.UsageError) as refusal:
            use(path)
        messages.append(str(refusal.value))
    return messages


@pytest.mark.parametrize("start", ["absent", "format 1"])
def test_writers_and_a_reader_share_a_store_from_its_creation_or_upgrade(tmp_path, start):
    path = tmp_path / "runs.db"
    old = len(tk.load(shutil.copy(FORMAT_1, path))) if start == "format 1" else 0
    script = """
print(flush=True)
input()
database.prepare(store)
for n in range(25):
    add(sys.argv[2], str(n), tool="sweep")
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "cwd": ROOT}
    with contextlib.ExitStack() as stack:
        writers = [
            stack.enter_context(
                subprocess.Popen([sys.executable, "-c", WRITER + script, path, run], **pipes)
            )
            for run in "abc"
        ]
        for writer in writers:
            writer.stdout.readline()
        for writer in writers:
            os.write(writer.stdin.fileno(), b"\n")
        while any(writer.poll() is None for writer in writers):
            if path.exists():
                steps = tk.load(path, "steps", run_id="a", columns=["trial_key"])
                assert set(steps["trial_key"].value_counts()) <= {3}
    assert [writer.returncode for writer in writers] == [0, 0, 0]
    assert tk.load(path)["tool"].value_counts().to_dict() == {"sweep": 75} | (
        {"": old} if old else {}
    )


@pytest.mark.slow
def test_two_real_sweeps_share_a_store_with_a_reader(tmp_path):
    path = tmp_path / "runs.db"
    command = [sys.executable, "-m", "toolkit", "sweep", "quick", "-b", "eager", "-p", "fp32"]
    command += ["--timing-budget", "0.01", "--store", path]
    with subprocess.Popen(command, cwd=ROOT) as one, subprocess.Popen(command, cwd=ROOT) as two:
        seen = 0
        for sweep in (one, two):
            while sweep.poll() is None:
                now = len(tk.load(path)) if path.exists() else 0
                assert now >= seen
                seen = now
                with contextlib.suppress(subprocess.TimeoutExpired):
                    sweep.wait(0.3)
    assert (one.returncode, two.returncode) == (0, 0)
    df = tk.load(path)
    assert set(df["status"]) == {"ok"}
    assert df["run_id"].nunique() == 2
    assert set(df["trial_key"].value_counts()) == {2}


def test_a_writer_killed_halfway_through_a_row_leaves_the_others_whole(store):
    size = store.stat().st_size
    script = """
class Fatal:
    def __int__(self):
        os.kill(os.getpid(), 9)

# The message is too long for SQLite's cache, so part of it reaches the file before the kill.
row = {"run_id": "r", "trial_key": "k", "message": "x" * 8_000_000}
database.append(store, Outcome(row, {"steps": [{"step": 1}, {"step": Fatal()}]}))
"""
    assert python("-c", WRITER + script, store).returncode == -9
    assert store.stat().st_size > size
    assert tk.load(store)["run_id"].tolist() == ["run0"]
    assert tk.load(store, "steps").empty
    assert len(tk.load(write_store(store, row(minute=1)))) == 2


FILL = """
database.prepare(store)
try:
    for n in range(1000):
        before = store.read_bytes()
        add("r", str(n), message="x" * 20_000)
except UsageError as error:
    database.revision(store)
    assert store.read_bytes() == before
    pathlib.Path(sys.argv[2]).write_bytes(before)
    print(n, error)
"""


@pytest.mark.parametrize("limit", ["a small disk", "a limit on file size"])
def test_a_full_disk_is_named_and_the_stored_rows_stay(tmp_path, limit):
    (disk := tmp_path / "disk").mkdir()
    mount = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=300k none "$0" && "$@"', disk]
    cap = "resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, 300_000))"
    prefix, script = (mount, FILL) if limit == "a small disk" else ([], cap + FILL)
    if prefix and (not shutil.which("unshare") or subprocess.run([*mount, "true"]).returncode):
        pytest.skip("needs to mount a small tmpfs in a namespace of its own")
    arguments = [sys.executable, "-c", WRITER + script, disk / "runs.db", tmp_path / "copy.db"]
    done = subprocess.run([*prefix, *arguments], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    count, message = done.stdout.split(" ", 1)
    assert message.startswith("The disk is full")
    assert len(tk.load(tmp_path / "copy.db")) == int(count) > 0


@pytest.fixture
def public_folder():
    """Unlike `tmp_path`, another user can reach it."""
    with tempfile.TemporaryDirectory() as name:
        Path(name).chmod(0o777)
        yield Path(name)


@contextlib.contextmanager
def as_ordinary_user():
    """Nothing is read-only for root."""
    if os.getuid():
        yield
        return
    os.setresuid(NOBODY, NOBODY, 0)
    try:
        yield
    finally:
        os.setresuid(0, 0, 0)


@pytest.mark.parametrize("old", [False, True])
@pytest.mark.parametrize(
    ("file_mode", "folder_mode", "complaint"),
    [(0o444, 0o777, "The store .* is read-only"), (0o666, 0o555, "The folder .* is read-only")],
)
def test_a_read_only_store_is_read_but_refuses_a_sweep(
    public_folder, store, old, file_mode, folder_mode, complaint
):
    path = Path(shutil.copy(FORMAT_1 if old else store, public_folder))
    rows, before = tk.load(path), path.read_bytes()
    path.chmod(file_mode)
    public_folder.chmod(folder_mode)
    with as_ordinary_user():
        assert tk.load(path).equals(rows)
        with pytest.raises(tk.UsageError, match=complaint):
            database.prepare(path)
        with pytest.raises(tk.UsageError, match=complaint):
            database.append(path, Outcome(row(minute=1)))
    assert path.read_bytes() == before
    assert list(public_folder.iterdir()) == [path]


def test_other_places_that_cannot_hold_a_store_are_named(public_folder, store):
    secret = Path(shutil.copy(store, public_folder))
    secret.chmod(0)
    public_folder.chmod(0o555)
    with as_ordinary_user():
        with pytest.raises(tk.UsageError, match=f"The folder {public_folder} is read-only"):
            database.prepare(public_folder / "new" / "runs.db")
        with pytest.raises(tk.UsageError, match="may not read"):
            tk.load(secret)
    with pytest.raises(tk.UsageError, match=r"runs\.db is a file"):
        database.prepare(store / "runs.db")
    assert all("is a folder" in message for message in refusals(public_folder))


def altered(script):
    def alter(path):
        with contextlib.closing(sqlite3.connect(path)) as other:
            other.executescript(script)

    return alter


def overwrite_second_page(path):
    with path.open("r+b") as file:
        file.seek(4096)
        file.write(b"\xff" * 4096)


@pytest.mark.parametrize(
    ("spoil", "complaint"),
    [
        (lambda path: path.write_text("case,error\n" * 100), "is not a store"),
        (lambda path: path.write_text("\n"), "is not a store"),
        (altered("PRAGMA application_id = 0"), "another program's"),
        (altered("PRAGMA user_version = 99"), "format version 99"),
        (altered("DROP TABLE trials"), "is damaged"),
        (lambda path: os.truncate(path, 9000), "is damaged"),
        (overwrite_second_page, "is damaged"),
        (
            lambda path: path.write_bytes(path.read_bytes().replace(b"TABLE", b"T\xffBLE")),
            "damaged",
        ),
    ],
)
def test_a_file_that_is_no_sound_store_of_this_format_is_refused_and_untouched(
    store, spoil, complaint
):
    spoil(store)
    before = store.read_bytes()
    for message in refusals(store):
        assert complaint in message
        assert str(store) in message
    assert store.read_bytes() == before
    assert list(store.parent.iterdir()) == [store]


def test_a_damaged_store_is_not_imported_even_where_its_rows_still_read(store, tmp_path):
    with contextlib.closing(sqlite3.connect(store)) as opened:
        query = "SELECT rootpage FROM sqlite_master WHERE name = 'blame_by_trial'"
        (page,) = opened.execute(query).fetchone()
    with store.open("r+b") as file:
        file.seek((page - 1) * 4096)
        file.write(bytes(4096))
    assert len(tk.load(store)) == 1
    with pytest.raises(tk.UsageError, match="is damaged"):
        import_files(tmp_path / "new.db", [store])


@pytest.mark.parametrize("change", ["error = 'low'", "seed = 'x'", "created_at = 'then'"])
def test_a_value_that_another_tool_spoiled_is_reported_as_damage(store, change):
    altered(f"UPDATE trials SET {change}")(store)
    with pytest.raises(tk.UsageError, match="is damaged"):
        tk.load(store)


def test_a_store_that_stays_locked_is_given_up_with_the_reason(store, monkeypatch):
    monkeypatch.setattr(connection, "_ATTEMPT_SECONDS", 0.01)
    monkeypatch.setattr(connection, "_PATIENCE_SECONDS", 0.05)
    with contextlib.closing(sqlite3.connect(store)) as other:
        other.execute("BEGIN EXCLUSIVE")
        assert all("locked" in message for message in refusals(store))


def test_an_export_is_no_place_for_new_rows(store, tmp_path):
    export_file(store, file := tmp_path / "rows.parquet")
    before = file.read_bytes()
    with pytest.raises(tk.UsageError, match="opgauge import"):
        database.prepare(file)
    assert file.read_bytes() == before
