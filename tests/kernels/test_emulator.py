"""The emulator must catch what a card would get wrong, in kernels and in host code."""

from pathlib import Path

import numpy as np
import pytest

from gpugnok.errors import DeviceFault
from gpugnok.kernels.emulator import compiler
from gpugnok.kernels.emulator.device import EmulatedDevice
from gpugnok.kernels.runtime.kernel import specialise
from gpugnok.kernels.runtime.stream import Stream, Traffic

pytestmark = pytest.mark.host_only

PLANTED = Path(__file__).parents[1] / "support" / "planted" / "planted.cu"
FLOAT = np.dtype("float32")
VALUES = np.arange(256, dtype=FLOAT)
REVERSED = VALUES.reshape(-1, 64)[:, ::-1].ravel()


@pytest.fixture
def stream():
    return Stream(EmulatedDevice(0), Traffic())  # its own device, which a flaw may retire


def planted(flaw):
    return specialise(PLANTED, FLOAT, threads=64, shared_bytes=64 * 20, FLAW=flaw)


def run(stream, flaw):
    out = stream.device.allocate(256, FLOAT)
    stream.launch(planted(flaw), 4, stream.send(VALUES), 256, out)
    return stream.fetch(out)


def test_a_sound_kernel_passes_in_every_order(stream):
    for _ in range(6):
        np.testing.assert_array_equal(run(stream, "NONE"), REVERSED)


def test_the_portable_fibers_give_the_same(stream, monkeypatch):
    monkeypatch.setattr(
        compiler, "_COMMON_OPTIONS", (*compiler._COMMON_OPTIONS, "-DPORTABLE_FIBERS")
    )
    monkeypatch.setattr(compiler, "_toolchain", compiler._toolchain.__wrapped__)
    monkeypatch.setattr(compiler, "load", compiler.load.__wrapped__)
    np.testing.assert_array_equal(run(stream, "NONE"), REVERSED)


@pytest.mark.parametrize("turn", range(3))  # launches take turns at the three orders
@pytest.mark.parametrize(
    ("flaw", "message"),
    [
        ("BLOCK_BARRIER", "missing barrier"),
        ("WARP_BARRIER", "missing barrier"),
        ("REUSE", "missing barrier"),
        ("WRITE", "out-of-bounds write of 4 bytes, by thread 63 of block 3"),
        ("READ", "out-of-bounds read of 4 bytes, by thread 63 of block 3"),
        ("SHARED", "out-of-bounds write"),
        ("ALIGNMENT", "misaligned access"),
        ("EXIT", "never reach a __syncthreads"),
    ],
)
def test_a_planted_flaw_is_caught_and_retires_the_device(stream, flaw, message, turn):
    with pytest.raises(DeviceFault, match=message) as caught:
        run(stream, flaw)
    assert caught.value.kind == "bug"
    with pytest.raises(DeviceFault):
        stream.device.allocate(1, FLOAT)


def test_a_copy_that_is_not_awaited_leaves_poison(stream):
    assert np.isnan(run(stream, "AWAIT")).all()


def test_fresh_memory_is_poisoned(stream):
    assert np.isnan(stream.fetch(stream.device.allocate(9, FLOAT))).all()


@pytest.mark.parametrize(
    "body", ["__shared__ real mine[4]; *out = mine[0];", "atomicAdd(out, real(1));"]
)
def test_what_cannot_be_emulated_faithfully_does_not_build(stream, tmp_path, body):
    source = tmp_path / "odd.cu"
    source.write_text(f'#include "common/common.cuh"\nKERNEL odd(real* out) {{ {body} }}\n')
    stream.launch(specialise(source, FLOAT), 1, stream.zeros(1, FLOAT))
    with pytest.raises(DeviceFault, match="bug in gpugnok"):
        stream.wait()


def test_a_kernel_may_share_a_name_with_libc(stream, tmp_path):
    source = tmp_path / "step.cu"
    source.write_text(
        '#include "common/common.cuh"\nKERNEL step(real* out) { out[threadIdx.x] = 7; }\n'
    )
    out = stream.zeros(32, FLOAT)
    stream.launch(specialise(source, FLOAT, threads=32), 1, out)
    assert (stream.fetch(out) == 7).all()


def test_work_and_its_errors_are_put_off_until_a_wait(stream):
    sent = stream.send(VALUES)
    stream.launch(planted("WRITE"), 4, sent, 256, stream.zeros(256, FLOAT))
    other = Stream(stream.device, Traffic())
    assert np.isnan(other.fetch(sent)).all()
    with pytest.raises(DeviceFault):
        stream.wait()


def test_an_event_orders_two_streams(stream):
    sent, other = stream.send(VALUES), Stream(EmulatedDevice(1), Traffic())
    other.queue.after(stream.queue.record())
    copied = other.device.allocate(256, FLOAT)
    other.copy(copied, sent)
    np.testing.assert_array_equal(other.fetch(copied), VALUES)


def test_pinned_buffers_are_not_refilled_before_their_copy_has_run(stream):
    target = stream.device.allocate(256, FLOAT)
    for start in range(0, 256, 32):
        part = VALUES[start : start + 32]
        stream.send_staged(
            target.part(start, start + 32), lambda to, part=part: np.copyto(to, part)
        )
    np.testing.assert_array_equal(stream.fetch(target), VALUES)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda a, s: a[:2], TypeError, "takes 3 arguments"),
        (lambda a, s: [a[0], 256.0, a[2]], TypeError, "n must be int64"),
        (lambda a, s: [a[0], 2**63, a[2]], OverflowError, None),
        (lambda a, s: [a[0].address, *a[1:]], TypeError, "from must be a buffer of float32"),
        (lambda a, s: [s.zeros(256, np.float64), *a[1:]], TypeError, "buffer of float32"),
        (lambda a, s: [EmulatedDevice(1).allocate(256, FLOAT), *a[1:]], ValueError, "emulated:1"),
    ],
)
def test_arguments_are_checked_against_the_declaration(stream, change, error, message):
    arguments = [stream.send(VALUES), 256, stream.zeros(256, FLOAT)]
    with pytest.raises(error, match=message):
        stream.launch(planted("NONE"), 4, *change(arguments, stream))


@pytest.mark.parametrize("limits", [{"threads": 48}, {"threads": 2048}, {"shared_bytes": 65537}])
def test_block_limits_are_checked(limits):
    with pytest.raises(ValueError, match="planted"):
        specialise(PLANTED, FLOAT, **limits)
