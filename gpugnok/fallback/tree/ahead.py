"""The kernels that a fit of trees is about to need, so that they compile side by side."""

from functools import cache

from gpugnok.arrays import DType
from gpugnok.fallback.runtime import programs, team
from gpugnok.fallback.runtime.ahead import Wanted, compile_together
from gpugnok.fallback.tree import binning, ensemble, gradients, histograms, nodes, row_lists, splits
from gpugnok.ops.tree.gradients import LossKind


@cache
def compile_for_trees(
    dtype: DType, loss: LossKind, general: bool, best_first: bool, cores: int
) -> None:
    """`general` trees have constraints or entropy."""
    compile_together(tree_kernels(dtype, loss, general, best_first), cores)


def tree_kernels(dtype: DType, loss: LossKind, general: bool, best_first: bool) -> list[Wanted]:
    step = team.STEP_SIGNATURE
    kernels = [
        (splits, "find_splits", step, (general,)),
        (gradients, "gradient_step", step, (gradients.loss_group(loss),)),
        (nodes, "apply_splits", step, (general or best_first,)),
        (ensemble, "_add_trees", ensemble.signature(dtype), ()),
        (histograms, "build_histograms", step, ()),
        (binning, "_bin", binning.signature(dtype), ()),
        (row_lists, "start_at_root", step, ()),
        (row_lists, "partition_rows", step, ()),
        (histograms, "subtract_histograms", step, ()),
        (team, "take_step", step, ()),
        (programs, "_take_steps", step * 2, ()),
        (team, "_help", step, ()),
        (nodes, "copy_by_depth", step[:2], ()),
    ]
    return [Wanted(module.__name__, *rest) for module, *rest in kernels]  # type: ignore[arg-type]
