"""Inductor's cache folder: bounded, repaired, and as good in a second process as in the first."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from filelock import FileLock

from toolkit.backends.inductor import cache as inductor_cache
from toolkit.backends.inductor.cache import CompileEvent, build_seconds, clean


@pytest.fixture
def folder(monkeypatch, tmp_path):
    monkeypatch.setenv("OPGAUGE_HOME", str(tmp_path))
    monkeypatch.delenv("TORCHINDUCTOR_CACHE_DIR")
    return Path(inductor_cache.cache_folder())


def put(folder, name, content=b"x" * 100, age=0):
    (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    os.utime(path, (10**9 - age,) * 2)
    return path


@pytest.mark.parametrize("damage", [b"", b"x" * 50, b"y" * 100])
def test_a_changed_file_goes_and_a_rewritten_one_stays(folder, damage):
    changed, rewritten = put(folder, "ab/c1.py"), put(folder, "ab/c2.py")
    kernel, sibling = (put(folder, f"triton/0/KEY/kernel.{kind}") for kind in ("cubin", "json"))
    clean(folder)
    changed.write_bytes(damage)
    kernel.write_bytes(damage)
    rewritten.write_bytes(rewritten.read_bytes())
    clean(folder)
    assert [path.exists() for path in (changed, kernel, sibling, rewritten)] == [False] * 3 + [True]


def test_a_library_that_was_never_finished_goes_unless_it_is_being_linked(folder):
    whole, cut, linking = (put(folder, f"ab/c{number}.main.so") for number in (1, 2, 3))
    for library in (cut, linking):
        library.with_name(f"{library.stem}_CxxBuild").mkdir()
    with FileLock(put(folder, "locks/c3.lock")):
        clean(folder)
    assert [path.exists() for path in (whole, cut, linking)] == [True, False, True]


@pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
def test_what_inductor_leaves_behind_a_killed_linker_is_removed(folder, monkeypatch):
    from torch._inductor import cpp_builder

    source, options = put(folder, "ab/c1.main.cpp"), cpp_builder.CppOptions()
    builder = cpp_builder.CppBuilder("c1.main", str(source), options, str(source.parent))
    library = Path(builder.get_target_file_path())

    def killed(*args, **kwargs):
        library.write_bytes(b"\x7fELF")
        raise KeyboardInterrupt

    monkeypatch.setattr(cpp_builder, "run_compile_cmd", killed)
    with pytest.raises(KeyboardInterrupt):
        builder.build()
    assert (clean(folder), source.exists(), library.exists()) == (True, True, False)


def test_no_file_is_trusted_once_the_index_is_damaged(folder):
    library = put(folder, "ab/c1.main.so")
    put(folder, ".ledger.json", b'{"ab/c1.main.so": [')
    clean(folder)
    assert not library.exists()
    put(folder, "ab/c1.main.so")
    clean(folder)
    assert library.exists()


def test_the_oldest_files_go_beyond_the_limit_but_never_from_a_folder_of_the_users(
    folder, monkeypatch
):
    monkeypatch.setattr(inductor_cache, "LIMIT_BYTES", 250)
    for place, left in ((folder, [True, True, False]), (folder.with_name("mine"), [True] * 3)):
        paths = [put(place, f"ab/c{age}.py", age=age) for age in range(3)]
        clean(place)
        assert [path.exists() for path in paths] == left


def test_a_later_miss_that_found_its_libraries_built_keeps_the_real_time(tmp_path):
    def seconds(*event):
        return build_seconds(tmp_path, ["code"], "", [CompileEvent(*event, graphs=1)])

    assert [seconds(9.0, False), seconds(0.5, False), seconds(0.1, True)] == [9.0] * 3


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
def test_another_process_hits_the_cache_and_rebuilds_what_is_damaged(folder):
    def sweep():
        command = [
            sys.executable,
            "-m",
            "toolkit",
            "sweep",
            "instance_norm:shape=2x3x64",
            "-b",
            "inductor",
        ]
        command += [
            "-p",
            "amp-bf16",
            "--device",
            "cpu",
            "--timing-budget",
            "0.01",
            "--format",
            "json",
        ]
        (row,) = json.loads(subprocess.check_output(command, cwd=Path(__file__).parents[2]))
        assert row["status"] == "ok", row["message"]
        return row

    def truncate(*patterns):
        found = [path for pattern in patterns for path in folder.glob(pattern)]
        assert found
        for path in found:
            os.truncate(path, path.stat().st_size // 2)
        return {path: path.stat().st_size for path in found}

    first = sweep()
    sizes = truncate("??/*.so", "??/*.py", "??/*.cpp")
    second = sweep()
    assert (first["cache_hit"], second["cache_hit"]) == (False, True)
    assert (second["compile_s"], second["kernels"]) == (first["compile_s"], first["kernels"])
    assert all(path.stat().st_size > size for path, size in sizes.items() if path.suffix == ".so")
    truncate("fxgraph/*/*/*", "aotautograd/*/*")
    assert not sweep()["cache_hit"]
