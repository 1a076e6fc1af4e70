import json
import linecache
import os
import subprocess
import sys
from pathlib import Path

import pytest

from toolkit.model import code
from toolkit.model.code import code_digest

FILE = '''
import math

def loops(xs, *rest, scale=2, **options):
    """A docstring,
    which Python 3.13 dedents."""
    total: float = 0
    while total < 3:
        try:
            with open(f"{total:>{scale}}!") as file:
                total += sum([math.sin(x) for x in xs[1:] if x and not rest])
        finally:
            total -= 1
    return {key: value for key, value in options.items()}

first, second = (lambda x: x + 1), (lambda x: x + 2)
'''
TYPED = "lambda x, y: x.softmax(dim=-1)[1:y] * 2 + abs(y) if x.ndim > 1 else None"
# These are the same on every version of Python.
DIGESTS = ["9adaf87b2bc0", "456d6ca7cb82", "b5fcd40b6603", "3fb9cdc127d3"]
SCRIPT = """
import json, runpy, sys
code_digest = runpy.run_path(sys.argv[1])["code_digest"]
found = runpy.run_path(sys.argv[2])
functions = [found["loops"], found["first"], found["second"], eval(sys.argv[3])]
print(json.dumps([code_digest(f.__code__)[:12] for f in functions]))
"""
OTHER_PYTHONS = sorted(
    Path(os.environ.get("PYENV_ROOT", "~/.pyenv"))
    .expanduser()
    .glob("versions/3.1[2-9]*/bin/python")
)


@pytest.mark.parametrize("python", [sys.executable, *OTHER_PYTHONS], ids=str)
def test_every_python_gives_the_same_digests(python, tmp_path):
    (file := tmp_path / "model.py").write_text(FILE)
    command = [python, "-I", "-c", SCRIPT, code.__file__, file, TYPED]
    assert json.loads(subprocess.check_output(command)) == DIGESTS


@pytest.fixture(params=["file", "cell", "no source"])
def digest_of(request, tmp_path, monkeypatch):
    def digest(text):
        name = str(tmp_path / f"model{len(made)}.py")
        if request.param == "file":
            Path(name).write_text(text)
        elif request.param == "cell":
            monkeypatch.setitem(linecache.cache, name, (len(text), None, [text], name))
        made.append(scope := {})
        exec(compile(text, name, "exec"), scope)
        return code_digest(scope["f"].__code__)

    made = []
    return digest


def test_files_lines_comments_and_docstrings_do_not_count(digest_of):
    plain = "def f(x):\n    return [2 * y for y in x]\n"
    dressed = '\n\ndef f(x: list):\n    """Twice."""\n    # Why.\n    return [2*y for y in (x)]\n'
    assert digest_of(plain) == digest_of(dressed)


def test_every_change_of_behaviour_counts(digest_of):
    texts = [
        *(
            f"f = lambda x, y: {body}"
            for body in ("x + 1", "x + 1.0", "x + True", "x - 1", "y + 1")
        ),
        *(f"f = lambda x, y: x.sum({args})" for args in ("", "0", "dim=0", "axis=0", "b''", "''")),
        *(
            f"f = lambda x, y: {body}"
            for body in ("x and y", "x or y", "x < y", "f'{x!r}'", "f'{x}'")
        ),
        "f = lambda y, x: x + 1",
        "f = lambda x, *y: x + 1",
        "f = lambda x, y: [z + 1 for z in x]",
        "f = lambda x, y: [z + 2 for z in x]",
        "g, f = (lambda x, y: x + 1), (lambda x, y: x + 7)",
        "def f(x, y):\n    if y:\n        x += 1\n        x *= 2\n    return x",
        "def f(x, y):\n    if y:\n        x += 1\n    x *= 2\n    return x",
    ]
    assert len({digest_of(text) for text in texts}) == len(texts)


def test_a_file_that_was_edited_does_not_stand_for_the_code_that_was_loaded(tmp_path):
    file, functions = tmp_path / "model.py", []
    for factor in (2, 3):
        file.write_text(f"f = lambda x: x * {factor}\n")
        exec(compile(file.read_text(), str(file), "exec"), scope := {})
        functions.append(scope["f"])
    assert code_digest(functions[0].__code__) != code_digest(functions[1].__code__)
