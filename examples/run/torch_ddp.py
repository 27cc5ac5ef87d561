"""PyTorch's DistributedDataParallel on the rows of a Dataset.

    python examples/run/torch_ddp.py [tcp://head:8786]

PyTorch has one process group in a process, so give each worker one device, as dask-cuda does.
"""

import socket
import sys
from typing import Any

import numpy as np

import gpugnok as gg


def train(worker: Any, steps: int = 60, batch: int = 256) -> Any:
    import torch
    from torch import distributed

    if worker.device.startswith("cuda"):
        device, backend = worker.device, "nccl"
        X, y = torch.from_dlpack(worker.X), torch.from_dlpack(worker.y)
    else:
        device, backend = "cpu", "gloo"
        X, y = torch.tensor(worker.X), torch.tensor(worker.y)
    store = _store(worker)
    distributed.init_process_group(
        backend, store=store, rank=worker.rank, world_size=worker.world_size
    )
    try:
        network = torch.nn.Linear(X.shape[1], 1, device=device)
        model = torch.nn.parallel.DistributedDataParallel(network)
        optimiser = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(steps):  # the same number on every rank, however many rows it has
            if worker.cancelled:
                raise gg.TrainingCancelled
            rows = torch.randint(len(X), (batch,), device=device)
            optimiser.zero_grad()
            torch.nn.functional.mse_loss(model(X[rows])[:, 0], y[rows]).backward()
            optimiser.step()
        return network.weight.detach().cpu().numpy()[0]
    finally:
        distributed.destroy_process_group()


def _store(worker: Any) -> Any:
    """Left to itself, the store would listen on every interface."""
    from torch.distributed import TCPStore

    first = worker.rank == 0
    listener = socket.create_server(worker.rendezvous).detach() if first else None
    return TCPStore(*worker.rendezvous, worker.world_size, first, master_listen_fd=listener)


if __name__ == "__main__":
    gg.set_config(cluster=sys.argv[1] if sys.argv[1:] else None)
    X = np.random.default_rng(0).normal(size=(20_000, 4)).astype("float32")
    print(gg.run(train, gg.Dataset(X, X @ np.arange(1, 5, dtype="float32")))[0])
