import pytest

from toolkit.base.errors import UsageError
from toolkit.cases.named_model import read_named_model
from toolkit.jobs.typed_model import typed_model

PASTED = ["{}", '"{}"', "'{}'", "\u201c{}\u201d", ' "{}" ', "`{}`", "file://{}"]


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "my models").mkdir()
    for name in ("a.py", "it's.py", "a.onnx", "data.npz", "notes.txt", "sweep.toml", "config.json"):
        (folder / name).touch()
    return folder


@pytest.mark.parametrize("pasted", PASTED)
@pytest.mark.parametrize("name", ["a.py", "it's.py"])
def test_every_path_is_found_however_it_was_pasted(folder, pasted, name):
    paths = folder / name, folder / "data.npz", folder / "a.py"
    model, data, reference = map(pasted.format, paths)
    found = read_named_model(typed_model(model, data, "", reference).text)
    assert (found.location, found.data, found.reference) == (str(paths[0]), *paths[1:])


def test_escapes_and_options_survive(folder):
    path = folder / "a.onnx"
    for text in (str(path).replace(" ", "\\ "), path.as_uri(), f'"{path}"'):
        assert typed_model(f"{text}:batch=8").text == f"{path}:batch=8"


@pytest.mark.parametrize("text", ["hf:{}", '"hf:{}"', 'hf:"{}"', "HF:{}"])
def test_a_hub_model_is_a_name_or_a_folder(folder, text):
    for name in ("owner/name", folder):
        assert typed_model(text.format(name)).text == f"hf:{name}"
    assert typed_model(str(folder)).text == f"hf:{folder}"


@pytest.mark.parametrize(
    "name", ["missing.py", "notes.txt", "sweep.toml", "..", "nul\0.py", "x" * 5000, "a.py:oops"]
)
def test_what_is_no_model_is_refused(folder, name):
    with pytest.raises(UsageError):
        typed_model(f"{folder}/{name}")


@pytest.mark.parametrize(
    ("entries", "problem"),
    [
        (['""'], "no file"),
        (["hf:"], "names no model"),
        (["https://example.com/owner/name"], "hf:OWNER/NAME"),
        (["hf:name", '"/no/such.csv"'], "no data file at /no/such.csv:"),
        (["hf:name", "", "accuracy"], "name the data"),
        (["hf:name", "", "", __file__], "Only a case file"),
    ],
)
def test_a_wrong_entry_says_what_to_do(entries, problem):
    with pytest.raises(UsageError, match=problem):
        typed_model(*entries)
