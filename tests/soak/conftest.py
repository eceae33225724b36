import random

import pytest

from tests.support.qa import own_cache  # noqa: F401


@pytest.fixture
def soak(request):
    """Whether this is the full form, which `make soak` runs."""
    return request.config.getoption("--soak") is not None


@pytest.fixture
def rng(request):
    """It decides when each fault comes. What the job is doing at that moment still depends on the machine."""
    return random.Random(f"{request.config.getoption('--soak') or 0} {request.node.name}")


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
