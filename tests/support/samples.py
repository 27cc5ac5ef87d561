"""Data and comparisons that several test files use."""

from contextlib import closing

import numpy as np
import pytest

import gpugnok as gg
from gpugnok.data.inputs import as_host_array
from gpugnok.engine.devices import choose_devices
from gpugnok.kernels.runtime.stream import Stream, Traffic


def blobs(rows, width, k, dtype="float64", seed=0, spread=6.0):
    generator = np.random.default_rng(seed)
    centres = generator.normal(0, spread, (k, width))
    noise = generator.normal(size=(rows, width))
    return (centres[generator.integers(0, k, rows)] + noise).astype(dtype)


def bits(model):
    """Everything that a fit found, in a form that is equal only for the same bits."""
    centres, loss = model.cluster_centers_, model.report_.to_dict()["loss"]
    return centres.dtype, centres.tobytes(), model.labels_.tobytes(), model.inertia_, loss


def traffic(model):
    return model.report_.to_dict()["traffic"]


def with_fault(kind, after, call):
    with (
        gg.config_context(on_fault="fallback"),
        gg.testing.inject_fault(kind, after),
        pytest.warns(gg.FallbackWarning) as caught,
    ):
        result = call()
    assert len(caught) == 1
    return result


def first_device(name):
    return choose_devices(name, None, None)[0]


class ForeignArray:
    """A view of device memory that shows nothing but the CUDA array interface."""

    def __init__(self, base, view, device):
        """`view` is any NumPy view of the contiguous `base`, and is mirrored on the device."""
        with closing(Stream(device, Traffic())) as stream:
            self._buffer = stream.send(base)
            stream.wait()
        address = self._buffer.address + view.ctypes.data - base.ctypes.data
        self.dtype, self.has_nulls = view.dtype, False
        self.__cuda_array_interface__ = {
            "version": 3,
            "shape": view.shape,
            "typestr": view.dtype.str,
            "data": (address, True),
            "strides": None if view.flags.c_contiguous else view.strides,
        }


def on_device(values, device):
    values = np.ascontiguousarray(values)
    return ForeignArray(values, values, first_device(device) if isinstance(device, str) else device)


def from_device(array):
    assert hasattr(array, "__cuda_array_interface__"), "the result left the device"
    return as_host_array(array, "the result")
