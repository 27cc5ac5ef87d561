"""Distributed XGBoost on the rows of a Dataset.

Run it as `python examples/run/xgboost_workers.py [tcp://head:8786]`.
"""

import sys
from typing import Any

import numpy as np

import gpugnok as gg


def train(worker: Any, rounds: int = 20) -> Any:
    import xgboost
    from xgboost.collective import CommunicatorContext
    from xgboost.tracker import RabitTracker

    host, port = worker.rendezvous
    if worker.rank == 0:
        tracker = RabitTracker(worker.world_size, host, port, sortby="task")
        tracker.start()
    worker.allreduce(0)  # so that no rank calls before the tracker listens
    task = f"{worker.rank:05}"
    with CommunicatorContext(dmlc_tracker_uri=host, dmlc_tracker_port=port, dmlc_task_id=task):
        rows = xgboost.QuantileDMatrix(worker.X, worker.y, weight=worker.sample_weight)
        device = worker.device if worker.device.startswith("cuda") else "cpu"
        booster = xgboost.train({"device": device, "max_depth": 4}, rows, rounds)
    if worker.rank == 0:
        tracker.wait_for()
    return booster


if __name__ == "__main__":
    gg.set_config(cluster=sys.argv[1] if sys.argv[1:] else None)
    X = np.random.default_rng(0).normal(size=(20_000, 4)).astype("float32")
    booster = gg.run(train, gg.Dataset(X, X[:, 0] * X[:, 1]))[0]
    print(booster.inplace_predict(X[:3]), X[:3, 0] * X[:3, 1])
