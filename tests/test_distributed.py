"""Two processes give the gradients of one.

They drop different layers, and one has an empty item and lacks two modalities.
"""

import copy
import sys
from datetime import timedelta
from itertools import product

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import harken

LENGTHS = [[9, 0, 4], [30, 12]]


def recogniser():
    encoder = harken.ConformerEncoder(dim=8, num_layers=4, num_heads=2, dropout=0, layer_drop=0.5)
    return harken.CTCModel(encoder=encoder, vocab_size=4)


def transducer():
    return harken.Transducer(encoder=recogniser().encoder, vocab_size=4, durations=(0, 1, 2))


def fusion():
    text = harken.PooledEncoder(
        frontend=harken.Embedding(vocab_size=9, dim=4),
        encoder=harken.RecurrentEncoder(hidden_dim=4, cell="gru", bidirectional=True),
    )
    video = harken.RecurrentEncoder(hidden_dim=4)
    audio = harken.TransformerEncoder(dim=8, num_layers=3, num_heads=2, dropout=0, layer_drop=0.5)
    return harken.LateFusion(
        encoders={"audio": audio, "text": text, "video": video}, num_classes=3, dropout=0
    )


def loss(model, rank, step, kind):
    torch.manual_seed(10 * step + rank)
    x = harken.pack([torch.randn(n, 8) for n in LENGTHS[rank]])
    if kind is recogniser:
        return model(x).values.sin().sum()
    if kind is transducer:
        lattice = model(x, targets=[[[1, 2], [], [3]], [[2] * 40, [1]]][rank])
        return harken.transducer_loss(lattice)
    others = {"text": torch.randint(9, (2, 5)), "video": torch.randn(2, 3, 4)} if rank else {}
    return model({"audio": x, **others}).sin().sum()


def worker(rank, store):
    torch.set_num_threads(1)
    cases = [(kind, *reference(kind)) for kind in (recogniser, transducer, fusion)]
    dist.init_process_group("gloo", f"file://{store}", timedelta(seconds=60), 2, rank)
    for (kind, model, expected), engine in product(cases, (DistributedDataParallel, sharded)):
        parallel = engine(copy.deepcopy(model))
        for step in range(3):
            parallel.zero_grad()
            loss(parallel, rank, step, kind).backward()
            grads = [
                p.grad.full_tensor() if engine is sharded else p.grad for p in parallel.parameters()
            ]
            assert_close(grads, expected[step], atol=1e-4, rtol=1e-4)
    dist.barrier()
    dist.destroy_process_group()


def sampling_worker(rank, store):
    sampler = harken.FrameBudgetSampler([5] * 12, max_frames=10)
    dist.init_process_group("gloo", f"file://{store}", timedelta(seconds=60), 2, rank)
    shares = [None, None]
    dist.all_gather_object(shares, [item for batch in sampler for item in batch])
    assert len(sampler) == 3
    assert sorted(shares[0] + shares[1]) == list(range(12))
    dist.destroy_process_group()


def sharded(model):
    kinds = harken.ConformerBlock, harken.TransformerBlock, harken.RecurrentEncoder
    for module in [*(part for part in model.modules() if isinstance(part, kinds)), model]:
        fully_shard(module, mesh=init_device_mesh("cpu", (2,)))
    return model


def reference(kind):
    torch.manual_seed(0)
    model, expected = kind(), []
    for step in range(3):
        mean = (loss(model, 0, step, kind) + loss(model, 1, step, kind)) / 2
        expected.append(torch.autograd.grad(mean, list(model.parameters()), materialize_grads=True))
    return model, expected


@pytest.mark.parametrize("work", [worker, sampling_worker], ids=["ddp_and_fsdp2", "early_sampler"])
def test_on_two_processes(work, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    torch.multiprocessing.spawn(work, (tmp_path / "store",), nprocs=2)
