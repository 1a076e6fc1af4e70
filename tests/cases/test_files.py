import pytest
import torch

import toolkit as tk

GOOD = """\
import torch
print("loading")
class Model(torch.nn.Linear):
    pass
def get_inputs():
    return [torch.randn(2, 3)]
def get_init_inputs():
    return [3, 5]
"""


def load(tmp_path, source):
    path = tmp_path / "my case.py"
    path.write_bytes(source if isinstance(source, bytes) else source.encode())
    return tk.load_case(path)


def test_a_file_gives_the_same_eval_mode_case_each_time_and_keeps_stdout_clean(tmp_path, capsys):
    first, second = load(tmp_path, GOOD), load(tmp_path, GOOD)
    assert (first.name, first.model.training) == ("my case", False)
    assert torch.equal(first.model(*first.args), second.model(*second.args))
    assert capsys.readouterr().out == ""


def test_a_file_saved_on_windows_is_the_same_case(tmp_path):
    windows = load(tmp_path, GOOD.replace("\n", "\r\n").encode("utf-8-sig"))
    assert windows._origin.params == load(tmp_path, GOOD)._origin.params


def test_an_edit_is_seen_at_once(tmp_path):
    load(tmp_path, GOOD)
    assert load(tmp_path, GOOD.replace("[3, 5]", "[3, 7]")).model.out_features == 7


def test_a_file_may_import_the_modules_beside_it(tmp_path):
    (tmp_path / "widths_beside_it.py").write_text("OUT = 9")
    source = "from widths_beside_it import OUT\n" + GOOD.replace("[3, 5]", "[3, OUT]")
    assert load(tmp_path, source).model.out_features == 9


def test_a_file_never_gets_another_folders_module(tmp_path):
    for width in (7, 9):
        (tmp_path / str(width)).mkdir()
        (tmp_path / str(width) / "named_alike.py").write_text(f"OUT = {width}")
    source = "from named_alike import OUT\n" + GOOD.replace("[3, 5]", "[3, OUT]")
    assert load(tmp_path / "7", source).model.out_features == 7
    with pytest.raises(tk.UsageError, match=r"would get .*7/named_alike\.py in place of"):
        load(tmp_path / "9", source)


def test_a_file_that_registers_an_op_loads_twice(tmp_path):
    source = GOOD + 'torch.library.define("test_files::op", "(Tensor x) -> Tensor")'
    assert load(tmp_path, source)._origin == load(tmp_path, source)._origin


@pytest.mark.parametrize(
    ("source", "complaint"),
    [
        ("def broken(:", "does not load.*SyntaxError.*line 1"),
        ("\nimport not_installed", "does not load.*not_installed.*line 2"),
        ("raise SystemExit(3)", "does not load"),
        (b"\xff\xfe\x00binary", "does not load"),
        ("", "has no `Model`"),
        (GOOD.replace("get_inputs", "inputs"), "has no `get_inputs`"),
        (GOOD.replace("[3, 5]", "[]"), "cannot build its Model"),
        (GOOD.replace("return [torch", "[torch"), "returned None"),
        (GOOD.replace("3)]", "3), 1]"), "do not fit"),
    ],
)
def test_a_bad_file_is_refused_in_one_line(tmp_path, source, complaint):
    with pytest.raises(tk.UsageError, match=complaint) as raised:
        load(tmp_path, source)
    assert "\n" not in str(raised.value)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(tk.UsageError, match="no case file"):
        tk.load_case(tmp_path / "gone.py")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_file_in_another_encoding_is_the_same_case(tmp_path, encoding):
    text = (
        "import torch  # 2 \u00d7 3\nModel = torch.nn.ReLU\nget_inputs = lambda: [torch.randn(6)]\n"
    )
    (file := tmp_path / "case.py").write_text(text, "utf-8")
    clean = tk.load_case(file)._origin
    file.write_text(text, encoding, newline="\r\n")
    assert tk.load_case(file)._origin == clean
