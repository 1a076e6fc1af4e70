"""The manual's examples run, its links lead somewhere, and its tables match the code."""

import ast
import os
import re
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import typer

import toolkit as tk
from toolkit.backends.registry import BUILT_IN
from toolkit.base.precisions import PRECISIONS
from toolkit.base.rows import STATUSES
from toolkit.cli.program import program
from toolkit.store.schema import DETAILS, TRIALS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "data/README.md", *sorted(ROOT.glob("docs/*.md"))]
REFERENCE = (ROOT / "docs/reference.md").read_text()
ARCHITECTURE = (ROOT / "docs/architecture.md").read_text()
# The examples that take minutes run on smaller inputs.
SMALLER = {
    "sweep core": "sweep conv3d/small -b eager -p fp32",
    "sweep quick": "sweep quick -b eager -p fp32 --timing-budget 0.1",
    "sweep conv3d/same instance_norm": "sweep conv3d/small",
    "explain conv3d/same": "explain conv3d/small",
    "tune(case, budget=0.01)": "tune(case, budget=0.01, backends='onnxruntime', precisions='fp32')",
    "-n 300": "-n 10",
    "-n 20": "-n 1",
    "examples=100": "examples=3",
}
# These serve until they are stopped, or need a cluster. Tests of their own start them.
ELSEWHERE = re.compile(r"opgauge app|--ray")
PRELUDE = """
from toolkit.cli import main
import toolkit as tk

def command(*words):
    assert main(words) == 0, words

def check(df):
    if df is not None and "backend" in df:
        assert set(df["status"]) == {"ok"}, df["message"].tolist()
"""
MY_MODEL = "import torch\nModel = torch.nn.Tanh\nget_inputs = lambda: [torch.randn(8)]\n"


def examples(page):
    """Join a page's `opgauge` commands and Python blocks, in order, into one script."""
    steps = []
    for language, block in re.findall(r"```(sh|python)\n(.*?)```", page.read_text(), re.DOTALL):
        for long, short in SMALLER.items():
            block = block.replace(long, short)
        if language == "python":
            steps.append(f"{block}check(globals().get('df'))")
            continue
        for line in block.splitlines():
            if line.startswith("opgauge ") and not ELSEWHERE.search(line):
                steps.append(f"command(*{shlex.split(line.split(' > ')[0], comments=True)[1:]})")
    return "\n".join(steps)


def test_every_column_and_status_is_documented():
    page = REFERENCE
    meanings = STATUSES | {name: column.meaning for name, column in TRIALS.items()}
    assert [name for name, text in meanings.items() if f"| `{name}` | {text} |" not in page] == []
    assert [name for table in DETAILS.values() for name in table if f"`{name}`" not in page] == []


def test_every_command_and_flag_is_documented():
    commands = typer.main.get_command(program).commands
    options = [option for command in commands.values() for option in command.params]
    flags = {flag for option in options for flag in option.opts if flag.startswith("-")}
    assert [name for name in [*commands, *flags] if not re.search(f"`{name}[` ]", REFERENCE)] == []


def test_every_public_name_precision_and_backend_is_documented():
    manual = "".join(page.read_text() for page in PAGES)
    assert [name for name in tk.__all__ if not re.search(rf"(tk|toolkit)\.{name}\b", manual)] == []
    assert [name for name in PRECISIONS if f"`{name}`" not in REFERENCE] == []
    assert [name for name in BUILT_IN if f"| `{name}` |" not in manual] == []


def defined_names(body, prefix=""):
    for node in body:
        if isinstance(node, ast.Assign):
            yield from (prefix + ast.unparse(target) for target in node.targets)
        elif isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield prefix + node.name
            yield from defined_names(node.body, f"{prefix}{node.name}.")


def test_the_files_and_functions_of_the_architecture_exist():
    named = re.findall(r"`(\w+/[\w/.]*):?([\w.]*)`", ARCHITECTURE.replace("`toolkit/`", ""))
    assert len(named) > 20
    for path, name in named:
        file = ROOT / "toolkit" / path
        assert file.exists()
        assert not name or name in set(defined_names(ast.parse(file.read_text()).body)), path


def test_the_architecture_lists_the_layers_in_the_order_that_lint_enforces():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    (contract,) = project["tool"]["importlinter"]["contracts"]
    (block,) = re.findall(r"```text\n(.*?)```", ARCHITECTURE, re.DOTALL)
    listed = [name for line in block.splitlines() for name in line.partition("   ")[0].split()]
    assert ["__main__", *listed] == contract["layers"]


def test_every_link_and_benchmark_that_is_named_exists():
    missing = []
    for page in PAGES:
        text = page.read_text()
        for link, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
            file = page.parent / link if link else page
            headings = re.findall(r"^#+ (.*)", file.read_text(), re.M) if anchor else []
            anchors = [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
            missing += [(page.name, link, anchor)] * (
                not file.exists() or anchor not in ["", *anchors]
            )
        names = re.findall(r"-m benchmarks\.(\w+)", text)
        missing += [name for name in names if not (ROOT / f"benchmarks/{name}.py").exists()]
    assert missing == []


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [page for page in PAGES if examples(page)], ids=lambda p: str(p.relative_to(ROOT))
)
def test_the_examples_run_and_give_ok_rows(page, tmp_path):
    if "from transformers" in page.read_text():
        pytest.importorskip("transformers")
    for folder in ("tests", "data"):
        (tmp_path / folder).symlink_to(ROOT / folder)
    (tmp_path / "my_model.py").write_text(MY_MODEL)
    script = examples(page)
    if re.search(r"'export'|'results'|tk\.load\(\)", script):  # These read the default store.
        script = "tk.sweep('my_model.py', 'eager', 'fp32', timing_budget=0.1)\n" + script
    if "runs.db" in script:
        script = (
            "tk.sweep('conv_norm_pool', 'eager', 'fp32', mode='train', store='runs.db')\n" + script
        )
    (tmp_path / "examples.py").write_text(PRELUDE + script)
    environment = os.environ | {"OPGAUGE_HOME": str(tmp_path / "home"), "PLOTLY_RENDERER": "json"}
    done = subprocess.run(
        [sys.executable, "examples.py"],
        cwd=tmp_path,
        env=environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-3000:]
