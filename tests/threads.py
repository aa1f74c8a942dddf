"""A fixture that applies to every test of the module, or of the `conftest.py`, that imports it."""

import pytest
import torch


@pytest.fixture(autouse=True)
def one_thread():
    """These models are so small that threads only wait for each other."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
