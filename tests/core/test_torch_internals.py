import re
import subprocess
import sys
from pathlib import Path

import harken

SOURCE = Path(harken.__file__).parent

WITHOUT_INTERNALS = """
import torch

class Nothing:
    pass

names = {
    torch._C: ["_len_torch_dispatch_stack", "_are_functorch_transforms_active"],
    torch: ["_softmax_backward_data", "_assert_async"],
    torch.nn.modules.module: ["_global_forward_hooks"],
    torch.ops: ["mkldnn", "onednn"],
}
kept = [(owner, name, getattr(owner, name)) for owner in names for name in names[owner]]
for owner, name, _ in kept:
    setattr(owner, name, Nothing if owner is torch.ops else None)
import harken
for owner, name, value in kept:  # PyTorch itself still needs them.
    setattr(owner, name, value)

model = harken.ConformerEncoder(dim=64, num_layers=1, num_heads=2).eval()
x, lengths = torch.randn(2, 200, 64), [200, 90]
with torch.profiler.profile() as profile:
    y = model(x, lengths)
    y.sum().backward()
    torch.testing.assert_close(y[1, :90], model(x[1:, :90])[0], atol=1e-4, rtol=0)
    torch.testing.assert_close(harken.freeze(model)(x, lengths), y, atol=1e-4, rtol=0)
    assert (harken.quantize(model)(x, lengths) - y).norm() < 0.05 * y.norm()
assert not [event.name for event in profile.events() if "_pointwise" in event.name]
"""


def test_plain_routes_run_where_private_names_are_missing():
    subprocess.run([sys.executable, "-c", WITHOUT_INTERNALS], check=True)


def test_no_other_file_uses_a_private_name_of_pytorch():
    private = re.compile(
        r"torch[\w.]*\._[a-zA-Z]|torch\.\S+ import _|torch\.ops\.(mkldnn|onednn)"
        r"|\._(modules|parameters|buffers|orig_mod|\w+_hooks)\b"
    )
    users = [file.name for file in SOURCE.rglob("*.py") if private.search(file.read_text("utf-8"))]
    assert users == ["torch_internals.py"]
