"""Running every op on a device and on the CPU, and comparing the two."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpugnok.arrays import Array
from gpugnok.config import config_context
from gpugnok.data.encoding import Encoding
from gpugnok.data.host_table import HostTable
from gpugnok.data.inputs import as_table
from gpugnok.engine.allreduce import ring
from gpugnok.engine.devices import choose_devices
from gpugnok.engine.partitions import Partitions
from gpugnok.engine.placement import Placement
from gpugnok.fixedpoint import Scale
from gpugnok.kernels.runtime import Device
from gpugnok.kernels.stream import Stream, Traffic
from gpugnok.ops import kmeans
from gpugnok.ops.base import Op, Reduction
from gpugnok.ops.columns import ColumnRanges, ColumnSpread, Ranges
from gpugnok.ops.sampling import DrawRows, TakeRows, slots_for

#: A check's name, and what is wrong if anything is.
Verdict = tuple[str, str | None]

# Back ends add a block's floats in different orders. Each of up to 1,024 additions may round by
# half a unit in the last place; such errors partly cancel, so sums differ by a few dozen units.
_ROUNDING_UNITS = 128


@dataclass(frozen=True)
class Shape:
    rows: int
    width: int
    k: int
    dtype: str
    weighted: bool


#: Between them these reach every kernel: the second is too large for the one-pass k-means kernel.
QUICK_SHAPES = (Shape(2500, 32, 8, "float32", False), Shape(2100, 19, 150, "float64", True))


def quick_checks(device: str) -> Iterator[Verdict]:
    for shape in QUICK_SHAPES:
        for name, problem in compare_ops(device, shape):
            yield f"{name} ({shape.dtype}, k={shape.k})", problem
    first = choose_devices(device, 1, None)[0]
    yield "packing columns", _check_packing(first)
    yield "merging totals", _check_merging(first)


def sample(shape: Shape) -> tuple[Array, Array | None]:
    generator = np.random.default_rng([shape.rows, shape.width, shape.k])
    values = generator.normal(3, 2, (shape.rows, shape.width)).astype(shape.dtype)
    weights = generator.choice([0, 0.3, 1, 7], shape.rows).astype(shape.dtype)
    weights[0] = 1
    return values, weights if shape.weighted else None


def every_op(values: Array, k: int) -> list[Op]:
    """Every op, in an order in which each finds the fields that it reads."""
    (n, width), dtype = values.shape, values.dtype
    generator = np.random.default_rng(k)
    first, second = (kmeans.Centres.of(generator.normal(3, 1, (k, width)), dtype) for _ in range(2))
    ranges = Ranges(np.full(width, -32.0), np.full(width, 32.0), np.ones(width, bool))
    return [
        ColumnRanges(width),
        ColumnSpread.within(ranges, n, 7),
        kmeans.AssignAndSum(first, Scale.for_terms(np.full(width + 1, 7 * 64), n)),
        kmeans.Nearest(first),
        kmeans.Nearest(second, first_label=k),
        kmeans.LabelWeights(2 * k, Scale.for_terms(np.array([7]), n)),
        DrawRows(k, slots_for(k, n), kmeans.SQUARED_DISTANCES, key=2**63 + 5),
        TakeRows(generator.integers(0, n, 5), width),
        kmeans.Distances(first),
    ]


def run_ops(ops: list[Op], placement: Placement) -> list[list[Any]]:
    """Each op's results: the parts of its total, then the fields that it was the last to write."""
    results: list[list[Any]] = [[] for _ in ops]
    with config_context(on_fault="raise"), Partitions(placement) as rows:
        for op, parts in zip(ops, results, strict=True):
            if isinstance(op, Reduction):
                total = rows.reduce(op).fetch()
                parts += total if isinstance(total, tuple) else [total]
            else:
                rows.map(op)
        writers = {field: at for at, op in enumerate(ops) for field in op.writes}
        for field, at in writers.items():
            results[at].append(rows.fetch(field))
    return results


def compare_ops(device: str, shape: Shape) -> list[Verdict]:
    values, weights = sample(shape)
    ops, table = every_op(values, shape.k), HostTable(values)
    expected = run_ops(ops, Placement.plan(table, weights, 1, "cpu"))
    found = run_ops(ops, Placement.plan(table, weights, "auto", device))
    tolerance = _ROUNDING_UNITS * float(np.finfo(values.dtype).eps)
    verdicts: dict[str, str | None] = {}
    for op, ours, twins in zip(ops, found, expected, strict=True):
        for part, twin in zip(ours, twins, strict=True):
            name = type(op).__name__
            verdicts[name] = verdicts.get(name) or difference(part, twin, tolerance)
    return list(verdicts.items())


def difference(found: Any, expected: Any, tolerance: float = 0.0) -> str | None:
    """Floats may differ by `tolerance` times the largest expected one; all else must be equal."""
    found, expected = np.asarray(found), np.asarray(expected)
    if found.shape != expected.shape:
        return f"shape {found.shape}, where the twin has {expected.shape}"
    if expected.dtype.kind == "f":
        agree = np.abs(found - expected) <= tolerance * np.abs(expected).max()  # False at a NaN
    else:
        agree = found == expected
    if agree.all():
        return None
    at = int(np.argmin(agree))
    return f"value {at} is {found.flat[at]}, where the twin has {expected.flat[at]}"


def _check_packing(device: Device) -> str | None:
    values = np.arange(70 * 37, dtype=np.int16).reshape(70, 37)
    encoding = Encoding(np.tile([0.0, 3.0, 0.1], (37, 1)), np.dtype(np.float32))
    expected = np.empty(values.shape, np.float32)
    HostTable(values).encoded(encoding).read_into(0, expected)
    with closing(Stream(device, Traffic())) as stream:
        sent = stream.send(values)
        stream.wait()
        table = as_table(device.export(sent, values.shape)).encoded(encoding)
        return difference(stream.fetch(table.at_home(stream)), expected.ravel())


def _check_merging(device: Device) -> str | None:
    """Three streams stand in for three ranks, so that one device is enough."""
    partials = np.random.default_rng(0).integers(0, 2**64, (3, 700), np.uint64)
    streams = [Stream(device, Traffic()) for _ in partials]
    totals = [stream.send(partial) for stream, partial in zip(streams, partials, strict=True)]
    ring(streams, totals, "sum")
    merged = [stream.fetch(total) for stream, total in zip(streams, totals, strict=True)]
    return difference(merged, [partials.sum(axis=0)] * 3)
