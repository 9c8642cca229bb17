"""Nyström attention's error and time beside exact attention: python -m benchmarks.nystrom"""

import torch

import harken
from benchmarks.batches import runner
from benchmarks.harness import Contest, machine, measure

DIM, LANDMARKS = 256, 64


def frames(length: int, smoothing: int) -> torch.Tensor:
    """Noise of unit variance, in which about ``smoothing`` neighbouring frames are alike."""
    noise = torch.randn(1, DIM, length + smoothing - 1)
    return torch.nn.functional.avg_pool1d(noise, smoothing, 1).mT * smoothing**0.5


def main() -> None:
    torch.manual_seed(0)
    exact = harken.init_xavier(harken.MultiHeadAttention(dim=DIM, num_heads=4))
    nystrom = harken.NystromAttention(dim=DIM, num_heads=4, num_landmarks=LANDMARKS)
    nystrom.load_state_dict(exact.state_dict())
    print(machine(), end="\n\n")
    print("| Frames | Error, white | Error, smooth | Speed-up, inference | Speed-up, training |")
    print("| ---: | ---: | ---: | ---: | ---: |")
    for length in (64, 128, 256, 512, 1024, 2048, 4096):
        with torch.no_grad():
            inputs = (frames(length, smoothing) for smoothing in (1, 64))
            errors = [f"{(nystrom(x) - exact(x)).norm() / exact(x).norm():.0%}" for x in inputs]
        speedups = []
        for mode in ("infer", "train"):
            runs = (runner(layer, layer, mode) for layer in (nystrom, exact))
            contest = Contest(lambda rng, n=length: frames(n - rng.randrange(n // 16), 1), *runs)
            speedups.append(f"{measure(contest, seconds=1, seed=0).speedups['']:.2f}")
        print("|", " | ".join([str(length), *errors, *speedups]), "|", flush=True)


if __name__ == "__main__":
    main()
