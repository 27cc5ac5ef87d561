"""The code that only a GPU runs, against stand-ins; and what the doctor says of each machine."""

import ast
import inspect
import io
from functools import reduce

import numpy as np
import pynvml
import pytest
from rich.console import Console
from samples import bits, blobs, from_device, on_device

import gpugnok as gg
from gpugnok import doctor
from gpugnok.doctor.checks import moving
from gpugnok.engine import allreduce
from gpugnok.kernels import discovery

pytestmark = pytest.mark.host_only

GIB = 1 << 30
X = blobs(3000, 3, 4)


@pytest.fixture
def machine(monkeypatch, missing_tool):
    try:
        import stand_in_gpus
    except ImportError as error:
        missing_tool(f"CuPy does not load: {error}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    stand_in_gpus.forget_devices()
    yield lambda *cards, nccl=False: stand_in_gpus.Machine(monkeypatch, cards, nccl)
    stand_in_gpus.forget_devices()


def fit(device, rows=X, partitions="auto"):
    return gg.KMeans(4, random_state=0, max_iter=3, partitions=partitions, device=device).fit(rows)


def places(model):
    return [partition["device"] for partition in model.report_.to_dict()["partitions"]]


def examine():
    console = Console(file=io.StringIO(), width=300)
    return doctor.run(console), console.file.getvalue()


def test_every_name_that_the_runtime_uses_exists_in_cupy(machine):
    from gpugnok.kernels import cupy_runtime

    nodes = ast.walk(ast.parse(inspect.getsource(cupy_runtime)))
    names = {ast.unparse(node) for node in nodes if isinstance(node, ast.Attribute)}
    used = [n for n in names if n.startswith(("cupy.", "runtime.", "driver.")) and "(" not in n]
    assert len(used) > 25
    for name in used:
        reduce(getattr, name.split("."), cupy_runtime)


@pytest.mark.parametrize("nccl", [False, True])
def test_three_cards_give_the_emulators_bits(machine, nccl):
    cards = machine((90, GIB), (75, GIB), (90, GIB), nccl=nccl)
    model = fit("auto")
    assert places(model) == ["cuda:0", "cuda:1", "cuda:2"]
    assert bits(model) == bits(fit("emulated"))
    assert (cards.all_reduces > 0, cards.aborts) == (nccl, 0)


def test_cards_are_chosen_by_nvmls_free_memory_under_cudas_numbers(machine):
    machine((90, 3 * GIB), (90, 2 * GIB), (90, GIB))
    assert places(fit("cuda", partitions=1)) == ["cuda:0"]
    assert places(fit("cuda:2,1", partitions=1)) == ["cuda:1"]
    assert places(fit("cuda:0,2", partitions=3)) == ["cuda:0", "cuda:0", "cuda:2"]
    with pytest.raises(gg.DeviceError, match="cuda:3 is absent"):
        fit("cuda:3")


@pytest.mark.parametrize(("first_free", "left_on"), [(GIB, 0), (0, 1)])
def test_the_current_card_is_put_back_unless_it_is_full(machine, first_free, left_on):
    cards = machine((90, first_free), (90, 2 * GIB))
    assert places(fit("auto", partitions=1)) == ["cuda:1"]
    assert cards.current == left_on


def test_a_card_that_is_kept_from_the_process_hides_no_other(machine, monkeypatch):
    cards = machine((90, GIB))

    def handle(index):
        if index == 0:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NO_PERMISSION)
        return cards.cards[0]

    monkeypatch.setattr(pynvml, "nvmlDeviceGetCount", lambda: 2)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByIndex", handle)
    assert places(fit("auto")) == ["cuda:0"]


def test_rows_on_a_card_are_used_there(machine):
    machine((90, 2 * GIB), (90, GIB))
    rows = on_device(X.astype("int32"), "cuda:1")
    model = fit("auto", rows, partitions=1)
    assert places(model) == ["cuda:1"]
    np.testing.assert_array_equal(from_device(model.predict(rows)), model.labels_)


@pytest.mark.parametrize(
    ("status", "kind", "retired"),
    [(2, "oom", False), (700, "bug", True), (701, "bug", False), (999, "lost", True)],
)
def test_cuda_errors_become_faults(machine, status, kind, retired):
    cards = machine((90, GIB))
    cards.failing_status = status
    with gg.config_context(on_fault="fallback"), pytest.warns(gg.FallbackWarning):
        assert fit("cuda").report_.to_dict()["faults"][0]["kind"] == kind
    cards.failing_status = None
    if retired:
        with pytest.raises(gg.DeviceError, match="cuda:0"):
            fit("cuda")
    else:
        assert places(fit("cuda")) == ["cuda:0"]


def test_a_refused_allocation_is_out_of_memory(machine):
    machine((90, 20_000))
    with pytest.raises(gg.DeviceError, match="ran out of memory"):
        gg.KMeans(2000, init=X[:2000, :1], device="cuda").fit(X[:2000, :1])


def test_an_all_reduce_that_hangs_is_given_up_at_its_deadline(machine, monkeypatch):
    cards = machine((90, GIB), (90, GIB), nccl=True)
    cards.hanging = True
    for deadline in ("DEADLINE", "_CLOSING_DEADLINE"):
        monkeypatch.setattr(allreduce, deadline, 0.05)
    monkeypatch.setattr("gpugnok.kernels.stream._CLOSING_DEADLINE", 0.05)
    with gg.config_context(on_fault="fallback"), pytest.warns(gg.FallbackWarning, match="answer"):
        assert bits(fit("cuda")) == bits(fit("cpu"))
    assert cards.aborts == 2


def test_the_doctor_on_a_sound_machine(machine):
    machine((90, GIB), (90, 2 * GIB), nccl=True)
    healthy, text = examine()
    assert healthy, text
    for finding in ("580.1, for CUDA up to 13.0", "sm_90, 2.0 of 8.0 GiB free", "2.27.7"):
        assert finding in text
    assert text.count("Kernels on cuda") == 3
    assert "FAILS" not in text


@pytest.mark.parametrize(
    ("architecture", "change", "advice"),
    [
        (60, {}, "needs sm_75"),
        (990, {}, "upgrade NVRTC"),
        (90, {"pynvml.nvmlSystemGetCudaDriverVersion": lambda: 11080}, "upgrade it to 525"),
        (90, {"gpugnok.kernels.discovery.find_spec": lambda name: None}, "cuda13 extra"),
        (90, {"cupy.cuda.runtime.getDeviceCount": lambda: __import__("no_cudart")}, "cuda13 extra"),
    ],
)
def test_a_card_that_cannot_be_used_is_never_passed_over_in_silence(
    machine, monkeypatch, architecture, change, advice
):
    machine((architecture, GIB))
    for name, replacement in change.items():
        monkeypatch.setattr(name, replacement)
    with pytest.warns(gg.FallbackWarning, match=advice):
        assert places(fit("auto")) == ["cpu"]
    healthy, text = examine()
    assert not healthy
    assert advice in text


def test_hidden_cards_mean_the_cpu_without_a_warning(machine, monkeypatch):
    machine((90, GIB))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert places(fit("auto")) == ["cpu"]
    assert "CUDA_VISIBLE_DEVICES" in discovery.find_gpus().obstacle.cause


def test_the_doctor_without_a_driver_checks_the_emulator_and_sees_a_wrong_kernel(
    machine, monkeypatch
):
    monkeypatch.setattr("gpugnok.kernels.nvml._start", lambda: "no library")
    healthy, text = examine()
    assert healthy
    assert "install the NVIDIA driver" in text
    assert "Kernels on emulated:2" in text

    monkeypatch.setattr(moving, "ring", lambda streams, totals, merge: None)
    healthy, text = examine()
    assert not healthy
    assert "FAILS: value 0" in text
