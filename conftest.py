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


@pytest.fixture(autouse=True)
def _seed_and_names(doctest_namespace):
    torch.manual_seed(0)
    doctest_namespace.update(torch=torch, harken=harken)
