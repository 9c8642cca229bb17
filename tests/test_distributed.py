"""Two processes, which drop different layers, give the gradients of one."""

import copy
import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import harken

LENGTHS = [[9, 0, 4], [30, 12]]


def loss(model, rank, step):
    torch.manual_seed(10 * step + rank)
    x = harken.pack([torch.randn(n, 8) for n in LENGTHS[rank]])
    return model(x).values.sin().sum()


def worker(rank, engine, store):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    model = harken.CTCModel(
        encoder=harken.ConformerEncoder(
            dim=8, num_layers=4, num_heads=2, dropout=0, layer_drop=0.5
        ),
        vocab_size=4,
    )
    alone, expected = copy.deepcopy(model), []
    for step in range(3):
        mean = (loss(alone, 0, step) + loss(alone, 1, step)) / 2
        expected.append(torch.autograd.grad(mean, list(alone.parameters()), materialize_grads=True))

    dist.init_process_group("gloo", f"file://{store}", timedelta(seconds=60), 2, rank)
    if engine == "ddp":
        model = DistributedDataParallel(model)
    else:
        for module in [*model.encoder.blocks, model]:
            fully_shard(module, mesh=init_device_mesh("cpu", (2,)))
    for step in range(3):
        model.zero_grad()
        loss(model, rank, step).backward()
        grads = [p.grad if engine == "ddp" else p.grad.full_tensor() for p in model.parameters()]
        assert_close(grads, expected[step], atol=1e-4, rtol=1e-4)
    dist.barrier()
    dist.destroy_process_group()


@pytest.mark.parametrize("engine", ["ddp", "fsdp2"])
def test_layer_drop_on_two_processes(engine, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    torch.multiprocessing.spawn(worker, (engine, tmp_path / "store"), nprocs=2)
