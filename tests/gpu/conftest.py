"""`pytest -m gpu` runs these. A test that takes `device` also has a slow twin on the CPU."""

import pytest
import torch


@pytest.fixture(
    scope="module",
    params=[
        pytest.param("cpu", marks=pytest.mark.slow),
        pytest.param("cuda:0", marks=pytest.mark.gpu),
    ],
)
def device(request):
    return request.param


@pytest.fixture
def needs_tf32():
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("needs a GPU with TF32")
