"""A pytest plug-in that has xdist replace a worker whose CUDA context is broken.

After one illegal address every CUDA call of a process fails, and so would all its later tests.
"""

import os


def pytest_runtest_logfinish() -> None:
    if "PYTEST_XDIST_WORKER" not in os.environ:
        return
    import torch

    from toolkit.trial.health import is_sound

    if torch.cuda.is_initialized() and not is_sound(torch.device("cuda")):
        os._exit(1)
