"""The manual's examples run, its links lead somewhere, and its tables match the code."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from toolkit.base.rows import STATUSES
from toolkit.store.schema import DETAILS, TRIALS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "data/README.md", *sorted(ROOT.glob("docs/*.md"))]
# What takes minutes as written runs on less.
SMALLER = {
    "sweep core": "sweep conv3d/small -b eager -p fp32",
    "sweep quick": "sweep quick -b eager -p fp32 --timing-budget 0.1",
    "sweep conv3d/same instance_norm": "sweep conv3d/small",
    "explain conv3d/same": "explain conv3d/small",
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
    """A page's `opgauge` commands and Python blocks, in order, as one script."""
    steps = []
    for language, block in re.findall(r"```(sh|python)\n(.*?)```", page.read_text(), re.DOTALL):
        for long, short in SMALLER.items():
            block = block.replace(long, short)
        if language == "python":
            steps.append(f"{block}check(globals().pop('df', None))")
            continue
        for line in block.splitlines():
            if line.startswith("opgauge ") and not ELSEWHERE.search(line):
                steps.append(f"command(*{shlex.split(line.split(' > ')[0], comments=True)[1:]})")
    return "\n".join(steps)


def test_every_column_and_status_is_documented():
    page = (ROOT / "docs/results.md").read_text()
    meanings = STATUSES | {name: column.meaning for name, column in TRIALS.items()}
    assert [name for name, text in meanings.items() if f"| `{name}` | {text} |" not in page] == []
    assert [name for table in DETAILS.values() for name in table if f"`{name}`" not in page] == []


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
    for folder in ("tests", "data"):
        (tmp_path / folder).symlink_to(ROOT / folder)
    (tmp_path / "my_model.py").write_text(MY_MODEL)
    script = examples(page)
    if "command(*['sweep'" not in script.partition("\n")[0] and re.search(
        r"export|tk\.load\(\)|results", script
    ):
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
