import platform
import subprocess
import sys

import pytest

PROGRAM = """
import resource, torch, harken
faults = []
for _ in range(20):
    tensors = [torch.ones(1 << 19) for _ in range(12)]
    del tensors
    faults.append(resource.getrusage(resource.RUSAGE_SELF).ru_minflt)
print(faults[-1] - faults[9])
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the thresholds are glibc's")
def test_a_new_process_reuses_the_pages_of_its_tensors():
    pages_of_one_round = 12 * 512
    assert int(subprocess.check_output([sys.executable, "-c", PROGRAM])) < pages_of_one_round
