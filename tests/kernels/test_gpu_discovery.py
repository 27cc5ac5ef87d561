"""Which cards are found, and what the doctor says of each machine, on the software driver."""

import io
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor

import pytest
from rich.console import Console

import gpugnok as gg
from gpugnok import doctor
from gpugnok.doctor import examination
from gpugnok.doctor.checks import moving
from gpugnok.doctor.parity import quick_checks
from gpugnok.kernels.runtime import discovery
from tests.support.every_model import partitions
from tests.support.samples import blobs
from tests.support.software_driver import GIB, Card, isolated, plug_in

pytestmark = pytest.mark.host_only

X = blobs(3000, 3, 4)
NVML_DRIVER_NOT_LOADED, NVML_LIBRARY_NOT_FOUND, NVML_MISMATCH = 9, 12, 18


def places(device, rows=X):
    model = gg.KMeans(4, init=X[:4], max_iter=1, partitions="auto", device=device).fit(rows)
    return partitions(model, "device")


def examine(family="moving"):
    """One family of checks is enough to see how the doctor reports."""
    examination.quick_checks = lambda device: quick_checks(device, family)
    console = Console(file=io.StringIO(), width=300)
    return doctor.run(console), console.file.getvalue()


@isolated
def test_the_doctor_checks_every_kernel_on_a_card():
    card = plug_in(Card()).card
    healthy, text = examine(family=None)
    assert healthy, text
    assert card.launches > text.count("agrees") > 50


@isolated
def test_the_doctor_lists_two_cards_and_checks_them_apart_and_together():
    plug_in(Card(), Card(8 * GIB, used=6 * GIB))
    healthy, text = examine()
    assert healthy, text
    for finding in ("580.1, for CUDA up to 13.0", "sm_90, 2.0 of 8.0 GiB free", "2.28.9"):
        assert finding in text
    assert text.count("Kernels on cuda") == 3


@isolated
def test_the_doctor_without_a_driver_checks_the_emulator_and_sees_a_wrong_kernel():
    plug_in().nvml_status = NVML_DRIVER_NOT_LOADED
    assert places("auto") == ["cpu"]  # with no warning
    healthy, text = examine()
    assert healthy
    assert "install the NVIDIA driver" in text
    assert "Kernels on emulated:2" in text

    moving.ring = lambda streams, accumulators, merge: None
    healthy, text = examine()
    assert not healthy
    assert "FAILS: value 0" in text


@pytest.mark.parametrize(
    ("architecture", "settings", "advice"),
    [
        (60, {}, "needs sm_75"),
        (990, {}, "upgrade NVRTC"),
        (90, {"cuda_version": 11080}, "upgrade it to 525"),
        (90, {"cuda_version": 11080, "nvml_status": NVML_LIBRARY_NOT_FOUND}, "upgrade it to 525"),
        (90, {"cuda_status": 803, "nvml_status": NVML_MISMATCH}, "reboot"),
        (90, {"cuda_status": 100, "nvml_status": NVML_MISMATCH}, "reboot"),
        (90, {"cuda_status": 803}, "reboot"),
        (90, {"cuda_status": 999, "nvml_status": 999}, "check nvidia-smi"),
        (90, {"cuda_status": 35}, "cuda13 extra"),
        (90, None, "cuda13 extra"),  # no CuPy
    ],
)
@isolated
def test_a_card_that_cannot_be_used_is_never_passed_over_in_silence(architecture, settings, advice):
    vars(plug_in(Card(architecture=architecture))).update(settings or {})
    if settings is None:
        sys.modules["cupy"] = None
    with pytest.warns(gg.FallbackWarning, match=advice):
        assert places("auto") == ["cpu"]
    with pytest.raises(gg.DeviceError, match=advice):
        places("cuda")
    healthy, text = examine()
    assert not healthy
    assert advice in text


@pytest.mark.parametrize("status", [NVML_MISMATCH, NVML_LIBRARY_NOT_FOUND])
@isolated
def test_cards_are_used_where_nvml_fails_but_cuda_works(status):
    plug_in(Card(), Card()).nvml_status = status
    assert places("auto") == ["cuda:0", "cuda:1"]
    driver = dict(examination._findings())["driver"]
    assert "NVML does not answer" in driver
    assert "not found (" not in driver


@isolated
def test_a_card_that_is_kept_from_the_process_hides_no_other():
    plug_in(Card(permitted=False), Card(), Card(permitted=False))
    assert places("auto") == ["cuda:0"]


@isolated
def test_hidden_cards_mean_the_cpu_without_a_warning():
    machine = plug_in(Card())
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    assert places("auto") == ["cpu"]
    assert "CUDA_VISIBLE_DEVICES" in discovery.find_gpus().obstacle.cause
    assert machine.owner is None


def in_a_fork(call):
    """The call is inherited, so it need not pickle."""
    fork = multiprocessing.get_context("fork")
    with ProcessPoolExecutor(1, fork, _inherited.append, (call,)) as pool:
        return pool.submit(_call_inherited).result(60)


_inherited = []


def _call_inherited():
    return _inherited[0]()


@pytest.mark.parametrize("starter", ["gpugnok", "cupy"])
@isolated
def test_a_child_forked_after_cuda_started_is_told_to_spawn(starter):
    import cupy

    plug_in(Card())
    assert in_a_fork(lambda: places("cuda")) == ["cuda:0"]  # CUDA has not started yet
    inputs = [X, cupy.asarray(X)]
    if starter == "gpugnok":
        inputs.append(gg.Dataset(X, device="cuda"))

    def child():
        for rows in inputs:
            with pytest.raises(gg.DeviceError, match="'spawn'"):
                places("cuda", rows)
        with pytest.warns(gg.FallbackWarning, match="'spawn'"):
            return places("auto")

    assert in_a_fork(child) == ["cpu"]
    assert places("cuda", inputs[-1]) == ["cuda:0"]
