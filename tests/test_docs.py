"""The manual's examples run, and its tables match the code."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from toolkit.store.schema import DETAILS, STATUSES, TRIALS

ROOT = Path(__file__).parents[1]


def test_every_column_and_status_is_documented():
    page = (ROOT / "docs/results.md").read_text()
    meanings = STATUSES | {name: column.meaning for name, column in TRIALS.items()}
    assert [name for name, text in meanings.items() if f"| `{name}` | {text} |" not in page] == []
    assert [name for table in DETAILS.values() for name in table if f"`{name}`" not in page] == []


@pytest.mark.slow
@pytest.mark.parametrize("page", ["README.md", "docs/cases.md", "docs/backends.md"])
def test_the_python_examples_run_and_give_ok_rows(page, tmp_path):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), flags=re.DOTALL)
    assert blocks
    check = "\nassert set(df['status']) == {'ok'}, df['message'].tolist()\n"
    (tmp_path / "examples.py").write_text("".join(block + check for block in blocks))
    subprocess.run([sys.executable, "examples.py"], cwd=tmp_path, check=True)
