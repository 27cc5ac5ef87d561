"""The benchmark's networks do the same work as ours."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest

import gpugnok as gg
from bench import runner
from bench.peers import mlp as peers
from bench.setting import Setting
from bench.spec import CPU, SKLEARN, Contender, Workload
from bench.workloads import mlp
from tests.support.mlp_samples import UNFINISHED, vector

pytestmark = UNFINISHED

HOST = Setting.choose("cpu", quick=True)


@pytest.mark.parametrize("peer", ["scikit-learn", "plain", "torch"])
def test_in_row_order_the_peers_take_our_steps(peer):
    job, plan = mlp.job(HOST, 2560), replace(mlp.plan((64, 64), 256, 3), shuffle=False)
    X, y = job.rows.host, job.y.astype(np.float32)
    if peer == "scikit-learn":
        found = peers.sklearn_fit(X, job.y, plan)()
    elif peer == "plain":
        found = peers.plain_fit(np, X, y, plan)
    else:
        torch = pytest.importorskip("torch", reason="PyTorch is an optional peer")
        found = peers.torch_fit(torch, torch.tensor(X), torch.tensor(y), plan)
    ours = gg.MLPClassifier(**plan.settings, device="cpu").fit(X, y)
    # PyTorch adds ε after correcting the second moment, and the others before. Only scikit-learn
    # and we count the penalty in the loss.
    assert runner.difference(vector(found), vector(ours)) < (3e-3 if peer == "torch" else 1e-5)
    np.testing.assert_allclose(found.loss_curve_, ours.loss_curve_, rtol=2e-4)


@pytest.mark.host_only
def test_the_tolerances_catch_half_the_rows():
    job, plan = mlp.job(HOST, 10_000), mlp.plan((64, 64), 256, 5)
    half = partial(peers.sklearn_fit, job.rows.host[::2], job.y[::2], plan)
    case = mlp.fit_case("fit", job, plan, [CPU, SKLEARN], untimed=[CPU, SKLEARN])
    case = replace(case, contenders=[*case.contenders, Contender("half", "peer", "host", half)])
    (result,) = runner.run("mlp", Workload(lambda _: iter([case])), HOST)
    assert [entry.status for entry in result.entries] == ["ok", "ok", "disagrees"]
