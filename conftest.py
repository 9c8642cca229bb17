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
    parser.addoption("--device", default="cpu", help="where tensors and modules are made")


def pytest_configure(config):
    if config.getoption("device") == "cpu":
        os.environ["TRITON_INTERPRET"] = "1"
    else:
        torch.set_default_device(config.getoption("device"))
        torch.backends.cudnn.allow_tf32 = False


@pytest.fixture(params=["tiles", "grid"])
def route(request, monkeypatch):
    """Send attention of any size down one route, and fail a test that never reaches it."""
    attention, name, calls = harken.ops.attention, f"attend_{request.param}", []
    attend = getattr(attention, name)
    monkeypatch.setattr(attention, name, lambda *a, **k: calls.append(1) or attend(*a, **k))
    monkeypatch.setattr(attention, "_suits_tiles", lambda *operands: True)
    with harken.attention_route("grid" if request.param == "grid" else "auto"):
        yield request.param
    assert calls, f"attention never took the {request.param}"


@pytest.fixture(autouse=True)
def _seed_and_names(doctest_namespace):
    torch.manual_seed(0)
    doctest_namespace.update(torch=torch, harken=harken)
