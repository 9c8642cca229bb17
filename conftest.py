import os

import pytest
import torch
from hypothesis import settings

import harken

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="where the tests that take a device run")


def pytest_configure(config):
    if config.getoption("device") == "cpu":
        os.environ["TRITON_INTERPRET"] = "1"
    else:
        torch.backends.cudnn.allow_tf32 = False


@pytest.fixture(scope="session")
def device(request):
    """Tests move modules and inputs to it. A default device would hide tensors made without."""
    return torch.device(request.config.getoption("device"))


@pytest.fixture(params=["fused", "grid"])
def route(request, monkeypatch):
    """Send attention of any size down one route, and fail a test that never reaches it."""
    back_end, calls = getattr(harken.ops.attention, request.param), []
    run = back_end.run
    monkeypatch.setattr(back_end, "run", lambda *operands: calls.append(1) or run(*operands))
    with harken.attention_route(request.param):
        yield request.param
    assert calls, f"attention never took the {request.param}"


@pytest.fixture(autouse=True)
def _seed_and_names(doctest_namespace):
    torch.manual_seed(0)
    doctest_namespace.update(torch=torch, harken=harken)
