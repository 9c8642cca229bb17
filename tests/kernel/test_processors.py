"""The CPU kernels, compiled for processors with fewer vector features."""

import pytest
import torch

from tests.ops.cpu import test_kernels
from tests.ops.cpu.test_running import python


@pytest.mark.parametrize(("name", "features"), [("haswell", "+avx,+avx2,+fma"), ("generic", "")])
def test_kernels_hold_with_fewer_vector_features(name, features):
    if features and not torch.cpu.get_capabilities().get("avx2"):
        pytest.skip("this processor has no AVX2")
    tests = test_kernels.__file__
    python("-m", "pytest", "-q", tests, NUMBA_CPU_NAME=name, NUMBA_CPU_FEATURES=features)
