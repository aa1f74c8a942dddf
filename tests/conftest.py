import functools

import pytest
import torch
from hypothesis import settings
from megapos.train.settings.hardware import can_compile

from tests.ranks import Ranks

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def ranks():
    pool = Ranks()
    yield pool
    pool.close()


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@functools.cache
def _hub_problem():
    from huggingface_hub import get_hf_file_metadata, hf_hub_url

    try:
        get_hf_file_metadata(hf_hub_url("openai-community/gpt2", "config.json"), timeout=20)
    except Exception as error:
        return f"the Hugging Face hub cannot be reached: {type(error).__name__}"
    return None


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    if item.get_closest_marker("inductor") and not can_compile("cpu"):
        pytest.skip("needs a C++ compiler, and an install path with no space")
    if item.get_closest_marker("hub") and _hub_problem():
        pytest.skip(_hub_problem())
