import shutil

import pytest

from tests.release.surface import FIXTURES


@pytest.fixture
def released_store(tmp_path):
    """A copy, since opening a store may upgrade it."""
    return shutil.copyfile(FIXTURES / "case-rows.db", tmp_path / "case-rows.db")
