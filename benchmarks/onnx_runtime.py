"""A peer's encoder, exported to ONNX Runtime."""

import random
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.batches import Batch, draw, with_less_padding


def session(path: Path) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # After a run its idle threads would slow the other contender's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(path, options)


class _Exportable(nn.Module):
    def __init__(self, peer: nn.Module, call: Callable[[Any], Tensor]) -> None:
        super().__init__()
        self.peer, self.call = peer, call

    def forward(self, x: Tensor, padding: Tensor) -> Tensor:
        return self.call(Batch(x, None, padding, None))


def in_onnx_runtime(
    peer: nn.Module, call: Callable[[Batch], Tensor], dim: int, shape: str, int8: bool = False
) -> dict[str, Callable[[Batch], object]]:
    """The ways to run it there: batched and, if there are several items, one by one."""
    example, names = draw("about-20", dim)(random.Random(0)), ["x", "padding"]
    # Each exporter fixes the lengths of the other library's modules.
    if isinstance(peer, nn.TransformerEncoder):
        options = {"dynamic_shapes": [dict.fromkeys((0, 1), torch.export.Dim.DYNAMIC)] * 2}
    else:
        options = {"dynamo": False, "dynamic_axes": {n: {0: "batch", 1: "time"} for n in names}}
    with tempfile.TemporaryDirectory() as folder:
        path, module = Path(folder) / "peer.onnx", _Exportable(peer, call).eval()
        inputs = example.x, example.padding
        torch.onnx.export(module, inputs, path, input_names=names, verbose=False, **options)
        if int8:
            from onnxruntime.quantization import quantize_dynamic

            quantize_dynamic(path, path, op_types_to_quantize=["MatMul"])
        runtime = session(path)

    def run(b: Batch) -> None:
        runtime.run(None, {"x": b.x.numpy(), "padding": b.padding.numpy()})

    name, apart = (
        "ONNX Runtime" + ", int8" * int8,
        with_less_padding(run, shape).get("item by item"),
    )
    ways = {} if shape == "mixed" else {name: run}
    return ways | ({f"{name}, item by item": apart} if apart else {})
