import os

import pytest
import torch


@pytest.fixture(scope="session", autouse=True)
def private_home(tmp_path_factory):
    """Keep the tests' stores and caches out of the user's own directories."""
    home = tmp_path_factory.mktemp("home")
    # The parallel test processes share one compiler cache, whose first use is slow.
    shared = home.parents[1] if "PYTEST_XDIST_WORKER" in os.environ else home
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OPGAUGE_HOME", str(home))
        patch.setenv("TORCHINDUCTOR_CACHE_DIR", str(shared / "inductor"))
        patch.setenv("OMP_NUM_THREADS", "1")
        torch.set_num_threads(1)
        yield home


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
