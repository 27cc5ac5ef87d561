"""Running every op on a device and on the CPU, and comparing the two."""

import pkgutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from gpugnok.arrays import Array
from gpugnok.config import config_context
from gpugnok.data.tables.host import HostTable
from gpugnok.engine.partitions import Partitions
from gpugnok.engine.placement import Placement
from gpugnok.ops.base import Op, Reduction

#: A check's name, and what is wrong if anything is.
Verdict = tuple[str, str | None]
#: Takes a device. No check needs another, so each may have a process of its own.
Check = Callable[[str], Iterator[Verdict]]

# Back ends add a block's floats in different orders. Each of up to 1,024 additions may round by
# half a unit in the last place; such errors partly cancel, so sums differ by a few dozen units.
ROUNDING_UNITS = 128


@dataclass(frozen=True)
class Shape:
    rows: int
    width: int
    k: int
    dtype: str
    weighted: bool


def every_check() -> list[tuple[str, Check]]:
    """Each with its module's name. Between them they run every op and every kernel."""
    return [
        (module.name, check)
        for module in pkgutil.iter_modules([str(Path(__file__).parent / "checks")])
        for check in import_module(f"gpugnok.doctor.checks.{module.name}").CHECKS
    ]


def quick_checks(device: str, family: str | None = None) -> Iterator[Verdict]:
    """The verdicts of every check, or of one family's."""
    for name, check in every_check():
        if family in (None, name):
            yield from check(device)


def op_check(every_op: Callable[[Array, int], list[Op]], shape: Shape) -> Check:
    return partial(_check_ops, every_op, shape)


def _check_ops(
    every_op: Callable[[Array, int], list[Op]], shape: Shape, device: str
) -> Iterator[Verdict]:
    for name, problem in compare_ops(every_op, device, shape):
        yield f"{name} ({shape.dtype}, k={shape.k})", problem


def op_checks(every_op: Callable[[Array, int], list[Op]], k: int | None = None) -> list[Check]:
    """At two shapes, of which the second is too large for the one-pass kernels."""
    return [
        op_check(every_op, Shape(2500, 32, k or 8, "float32", False)),
        op_check(every_op, Shape(2100, 19, k or 90, "float64", True)),
    ]


def sample(shape: Shape) -> tuple[Array, Array | None]:
    generator = np.random.default_rng([shape.rows, shape.width, shape.k])
    values = generator.normal(3, 2, (shape.rows, shape.width)).astype(shape.dtype)
    weights = generator.choice([0, 0.3, 1, 7], shape.rows).astype(shape.dtype)
    weights[0] = 1
    return values, weights if shape.weighted else None


def classes_for(rows: int, k: int) -> Array:
    """In short runs, as groups often are."""
    return np.arange(rows) // 3 * 7919 % max(k, 2)


def place(values: Array, weights: Array | None, k: int, device: str) -> Placement:
    targets = HostTable(classes_for(len(values), k).astype(values.dtype)[:, None])
    return Placement.plan(HostTable(values), weights, "auto", device).with_targets(targets)


def run_ops(ops: list[Op], placement: Placement) -> list[list[Any]]:
    """Each op's results: its decoded accumulators, then the row buffers that it wrote last."""
    results: list[list[Any]] = [[] for _ in ops]
    with config_context(on_fault="raise"), Partitions(placement) as rows:
        for op, parts in zip(ops, results, strict=True):
            if isinstance(op, Reduction):
                result = rows.reduce(op).fetch()
                parts += result if isinstance(result, tuple) else [] if result is None else [result]
            else:
                rows.map(op)
        writers = {row_buffer: at for at, op in enumerate(ops) for row_buffer in op.writes}
        for row_buffer, at in writers.items():
            results[at].append(rows.fetch(row_buffer))
    return results


def compare_ops(
    every_op: Callable[[Array, int], list[Op]], device: str, shape: Shape
) -> list[Verdict]:
    values, weights = sample(shape)
    ops = every_op(values, shape.k)
    expected = run_ops(ops, place(values, weights, shape.k, "cpu"))
    found = run_ops(ops, place(values, weights, shape.k, device))
    tolerance = ROUNDING_UNITS * float(np.finfo(values.dtype).eps)
    verdicts: dict[str, str | None] = {}
    for op, ours, on_cpu in zip(ops, found, expected, strict=True):
        for part, cpu_part in zip(ours, on_cpu, strict=True):
            name = type(op).__name__
            verdicts[name] = verdicts.get(name) or difference(part, cpu_part, tolerance)
    return list(verdicts.items())


def difference(found: Any, expected: Any, tolerance: float = 0.0) -> str | None:
    """Floats may differ by `tolerance` times the largest expected one; all else must be equal."""
    found, expected = np.asarray(found), np.asarray(expected)
    if found.shape != expected.shape:
        return f"shape {found.shape}, where the CPU kernel has {expected.shape}"
    if expected.dtype.kind == "f":
        agree = np.abs(found - expected) <= tolerance * np.abs(expected).max()  # False at a NaN
    else:
        agree = found == expected
    if agree.all():
        return None
    at = int(np.argmin(agree))
    return f"value {at} is {found.flat[at]}, where the CPU kernel has {expected.flat[at]}"
