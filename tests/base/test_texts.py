import sys
from pathlib import Path

import pytest

from tests.analysis.rows import ROOT
from toolkit.base.errors import UsageError
from toolkit.base.texts import read_text
from toolkit.cases.source_text import read_source

UNICODE = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"]
UNICODE += ["utf-32", "utf-32-le", "utf-32-be"]
# Statistical detectors take such short texts for another encoding.
WESTERN = ["plain", "é", "CPU®", "\u00d7", "°", "Größe", "\u201cquoted\u201d \u2013 €5…", "Ã"]
OTHER = ["名前", "Привет мир", "😀", "模型的输入是一个张量" * 4]
LAYOUTS = ["a,b\n{},1\n", "x=1 # {}\r\n", 'targets = "quick" # {}', "x = 1\n" * 50_000 + "# {}"]


@pytest.mark.parametrize("encoding", [*UNICODE, "cp1252"])
def test_text_reads_back_as_it_was_written(tmp_path, encoding):
    words = WESTERN + (OTHER if encoding in UNICODE else [])
    texts = [layout.format(word) for layout in LAYOUTS[:-1] for word in words]
    for text in [*texts, *(text + " " for text in texts), LAYOUTS[-1].format("Größe"), ""]:
        (file := tmp_path / "text").write_bytes(text.encode(encoding))
        assert read_text(file) == text


@pytest.mark.parametrize(
    "name", ["docs/dashboard.png", "tests/store/format-1.db", "tests/golden/net_8x10.npz"]
)
def test_a_binary_file_is_refused(name):
    with pytest.raises(UsageError, match=r"is not text .* save it as UTF-8"):
        read_text(ROOT / name)


def test_only_files_that_python_cannot_read_need_the_detector(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "chardet", None)
    file = Path(tmp_path, "model.py")
    file.write_bytes("# Größe\r\n".encode("utf-8-sig"))
    assert read_source(file) == "# Größe\n"
    file.write_bytes("# Größe\r\n".encode("utf-16"))
    with pytest.raises(UsageError, match="pip install chardet"):
        read_source(file)
