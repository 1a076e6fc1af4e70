import shutil

import pytest

from toolkit.backends import cache


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("OPGAUGE_HOME", str(tmp_path))


def write(folder):
    (folder / "artifact").write_bytes(bytes(100))


def test_a_hit_keeps_the_time_of_the_real_build():
    first, second = cache.cached("a", write, spent=7), cache.cached("a", write)
    assert (first.hit, second.hit) == (False, True)
    assert second.seconds == first.seconds >= 7


def test_a_truncated_entry_is_built_again():
    (cache.cached("a", write).folder / "artifact").write_bytes(b"short")
    entry = cache.cached("a", write)
    assert (entry.hit, (entry.folder / "artifact").stat().st_size) == (False, 100)


def test_a_failed_build_leaves_no_entry():
    with pytest.raises(ZeroDivisionError):
        cache.cached("a", lambda folder: (write(folder), 1 / 0))
    assert not cache.cached("a", write).hit


def test_old_entries_make_room_except_in_a_folder_of_the_users(monkeypatch, tmp_path):
    monkeypatch.setattr(cache, "LIMIT_BYTES", 150)
    old, new = (cache.cached(name, write).folder for name in "ab")
    assert (old.exists(), new.exists()) == (False, True)
    kept = [cache.cached(name, write, root=tmp_path / "mine").folder for name in "ab"]
    assert all(folder.exists() for folder in kept)


@pytest.mark.parametrize(
    "damage",
    [
        lambda folder: (folder / "artifact").write_bytes(bytes(99) + b"\1"),
        lambda folder: (folder / "artifact").unlink(),
        lambda folder: (folder / "record.json").write_bytes(b"\xff{"),
        lambda folder: (shutil.rmtree(folder), folder.write_text("a file")),
    ],
)
def test_any_other_damage_is_mended_too(damage):
    damage(cache.cached("a", write).folder)
    entry = cache.cached("a", write)
    assert (entry.hit, (entry.folder / "artifact").read_bytes()) == (False, bytes(100))


def test_the_cap_holds_over_many_entries(monkeypatch):
    monkeypatch.setattr(cache, "LIMIT_BYTES", 5000)
    for name in range(120):
        parent = cache.cached(str(name), write).folder.parent
        assert len(list(parent.glob("*/artifact"))) <= 50
