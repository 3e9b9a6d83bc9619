import pytest
import torch

from prerequisites import pytest_runtest_setup  # noqa: F401


@pytest.fixture(autouse=True)
def _same_random_numbers_in_every_run():
    torch.manual_seed(0)
