"""Evaluating a workload's targets."""

import operator
from collections.abc import Iterator, Sequence

from bench.results import CaseResult, LeftOut, NotMeasured, Results, TargetResult, Verdict
from bench.setting import Setting
from bench.spec import Target

_RELATIONS = {"≤": operator.le, "<": operator.lt, "≥": operator.ge, ">": operator.gt}


def evaluate_targets(
    workload: str, targets: Sequence[Target], cases: Sequence[CaseResult], setting: Setting
) -> Iterator[TargetResult]:
    """A run of only some cases passes over the targets that ask for what it left out."""
    for target in targets:
        try:
            yield evaluate_target(workload, target, cases, setting)
        except LeftOut:
            if not setting.selective:
                raise


def evaluate_target(
    workload: str, target: Target, cases: Sequence[CaseResult], setting: Setting
) -> TargetResult:
    def result(measured: float | None, verdict: Verdict, *reasons: str) -> TargetResult:
        about = workload, target.name, target.relation, target.limit
        return TargetResult(*about, measured, verdict, "; ".join(reasons) or None)

    if setting.emulated and not target.counted:
        return result(None, "not measured", "an emulated run shows no speed")
    results = Results(cases, len(setting.devices))
    try:
        measured = target.measure(results)
    except NotMeasured as reason:
        return result(None, "not measured", str(reason))
    if setting.quick or setting.emulated:
        return result(measured, "not judged", "the shapes are smaller than the targets'")
    met = _RELATIONS[target.relation](measured, target.limit)
    return result(measured, "met" if met else "missed", *results.notes)
