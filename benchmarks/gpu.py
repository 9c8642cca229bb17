"""Run the tests on a GPU, then its benchmark. It needs no network: make gpu

With --device cpu it runs at tiny sizes, with the kernel in Triton's interpreter.
"""

import argparse
import contextlib
import copy
import os
import random
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn

import harken
from benchmarks.harness import Contest, measure

# The other tests are of CPU routes, files or processes.
SUITE = (
    "tests/kernel/test_kernel.py tests/test_promises.py tests/blocks tests/layers tests/models "
    "tests/runtime/test_streaming.py"
)
TEST_SECONDS = 300


def peers(dim: int, layers: int, heads: int) -> dict[str, tuple[nn.Module, nn.Module, Any]]:
    """harken's encoder, the peer's, and how to call the latter on frames and their padding."""
    sizes = {"dim": dim, "num_layers": layers, "num_heads": heads}
    layer = nn.TransformerEncoderLayer(dim, heads, 4 * dim, batch_first=True, norm_first=True)
    plain = nn.TransformerEncoder(layer, layers, nn.LayerNorm(dim), enable_nested_tensor=False)
    found = {
        "Transformer, torch.nn": (
            harken.TransformerEncoder(**sizes, positions=None),
            plain,
            lambda x, padding: plain(x, src_key_padding_mask=padding),
        )
    }
    if find_spec("transformers") is None:
        print("transformers is not installed, so the Conformer has no peer")
        return found
    from transformers import ParakeetEncoder, ParakeetEncoderConfig

    parakeet = ParakeetEncoder(
        ParakeetEncoderConfig(
            hidden_size=dim,
            num_hidden_layers=layers,
            num_attention_heads=heads,
            intermediate_size=4 * dim,
            conv_kernel_size=31,
            layerdrop=0.0,
        )
    )
    # Both then take frames that are already subsampled.
    del parakeet.subsampling
    parakeet.subsampling = lambda x, mask: x
    parakeet._get_output_attention_mask = lambda mask, target_length: mask
    convolution = partial(harken.ConformerConvolution, norm="batch")
    return found | {
        "Conformer, transformers": (
            harken.ConformerEncoder(**sizes, convolution=convolution),
            parakeet,
            lambda x, padding: parakeet(x, ~padding).last_hidden_state,
        )
    }


def compare(device: torch.device, half: torch.dtype, routes: list[str]) -> None:
    dim, layers, heads, items, longest = (
        (512, 12, 8, 64, 900) if device.type == "cuda" else (32, 1, 2, 2, 20)
    )

    def draw(rng: random.Random) -> tuple[Tensor, Tensor, Tensor]:
        lengths = torch.tensor([rng.randint(longest // 10, longest) for _ in range(items)])
        padding = (torch.arange(int(lengths.max())) >= lengths[:, None]).to(device)
        return torch.randn(*padding.shape, dim, device=device), lengths, padding

    def step(module: nn.Module, call: Callable[..., Tensor], route: str, batch: Any) -> None:
        with harken.attention_route(route), torch.autocast(device.type, half):
            loss = call(*batch).float().square().mean()
        loss.backward()
        module.zero_grad()
        if device.type == "cuda":
            torch.cuda.synchronize()

    def peak(run: Callable[[Any], None]) -> str:
        if device.type != "cuda":
            return ""
        torch.cuda.reset_peak_memory_stats()
        run(draw(random.Random(0)))
        return f"{torch.cuda.max_memory_allocated() / 1e9:.1f}"

    print("\n| Training | Route | harken, ms | Peer, ms | Speed-up | harken, GB | Peer, GB |")
    print("| --- | --- | ---: | ---: | ---: | ---: | ---: |")
    for name, (ours, peer, call) in peers(dim, layers, heads).items():
        theirs = partial(
            step, peer.to(device), lambda x, n, padding, call=call: call(x, padding), "auto"
        )
        for route in routes:
            run = partial(step, ours.to(device), lambda x, n, _, ours=ours: ours(x, n), route)
            r = measure(Contest(draw, run, theirs), seconds=4 * (device.type == "cuda"), seed=0)
            times = f"{r.ours * 1e3:.1f} | {r.peer * 1e3:.1f} | {r.speedup:.2f}"
            print(f"| {name} | {route} | {times} | {peak(run)} | {peak(theirs)} |", flush=True)


def loss_curves(device: torch.device, half: torch.dtype, route: str) -> None:
    """Learn to give each frame's earlier neighbour, which needs the relative term."""
    steps, lengths = (200, [200, 37, 120, 64]) if device.type == "cuda" else (4, [9, 5])
    first = harken.TransformerEncoder(
        dim=64, num_layers=2, num_heads=2, positions="relative", dropout=0.0
    )
    print()
    for label, chosen, cast in (
        ("float32, grid", "grid", False),
        (f"{half}, {route}", route, True),
    ):
        torch.manual_seed(0)
        model, losses = copy.deepcopy(first).to(device), []
        optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
        for _ in range(steps):
            x = harken.pack([torch.randn(n, 64, device=device) for n in lengths])
            with harken.attention_route(chosen), torch.autocast(device.type, half, enabled=cast):
                loss = (model(x).values.float() - x.values.roll(1, 0)).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        print(f"Loss in {label}:", *(f"{loss:.3f}" for loss in losses[:: steps // 4] + losses[-1:]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cuda")
    device = parser.parse_args().device
    on_gpu = device.type == "cuda"
    if on_gpu and not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU. To try the command itself, pass --device cpu")
    print(torch.cuda.get_device_name(device) if on_gpu else "CPU", "with torch", torch.__version__)
    options = ["-n", "8" if on_gpu else "0"] if find_spec("xdist") else []
    options += [] if on_gpu else ["-k", "autocast"]
    command = [sys.executable, "-m", "pytest", "-q", f"--device={device}", *options, *SUITE.split()]
    status = 1
    with contextlib.suppress(subprocess.TimeoutExpired):
        status = subprocess.run(command, timeout=TEST_SECONDS).returncode
    if not on_gpu:
        os.environ["TRITON_INTERPRET"] = "1"
    half = torch.bfloat16 if on_gpu else torch.float16
    compare(device, half, ["grid", "packed", "kernel"])
    loss_curves(device, half, "kernel")
    sys.exit("The tests failed, or ran out of time" if status else 0)


if __name__ == "__main__":
    main()
