"""The hold-out that a model's options ask for."""

from gpugnok.data.holdout import Holdout
from gpugnok.data.sql_text import identifier
from gpugnok.data.sql_types import family
from gpugnok.draws import derive_key
from gpugnok.estimators.shared.parameters import seed
from gpugnok.estimators.shared.tasks import FORECASTING
from gpugnok.sqlgate.execute.columns import Roles
from gpugnok.sqlgate.execute.options import Options

_DEFAULT_FRACTION = 0.2


def read_holdout(options: Options, roles: Roles) -> Holdout | None:
    by, fraction = roles.split_by, options.get("test_fraction", _DEFAULT_FRACTION)
    kind = by and family(roles.types[by])
    is_series = FORECASTING in options.kind.classes
    method = options.get("split", "custom" if kind == "boolean" else None)
    if method is None and by is not None:
        raise options.refusal("split_by", "split_by needs split = 'time', 'group' or 'custom'")
    if fraction == 0 or (method is None and "test_fraction" not in options.given):
        return None
    method = method or ("time" if is_series else "random")

    if method == "custom" and "test_fraction" in options.given:
        cause = f"column {by!r} says which rows are held out, so test_fraction has no use"
        raise options.refusal("test_fraction", cause)
    if is_series and method != "custom":
        if method != "time" or by not in (None, roles.time):
            cause = "a series is held out at its end: use test_fraction alone, or split = 'custom'"
            raise options.refusal("split", cause)
        return Holdout(method, fraction)
    if method == "random" and by is not None:
        raise options.refusal("split_by", "split = 'random' has no use for split_by")
    if method != "random" and by is None:
        raise options.refusal("split", f"split = {method!r} needs split_by = 'a column'")
    needs = {"custom": ("boolean",), "time": ("whole", "fractional", "date", "time")}
    if by and kind not in needs.get(method, (kind,)):
        wanted = "a boolean" if method == "custom" else "a date, a time stamp or a number"
        cause = f"column {by!r} is {roles.types[by]}, and split = {method!r} needs {wanted}"
        raise options.refusal("split_by", cause)

    key = derive_key(seed(options.get("random_state", 0)), "split")
    return Holdout(method, fraction, by, key)


def split_key(holdout: Holdout, roles: Roles) -> str:
    """SQL for the value of each row that `Holdout.choose` goes by."""
    if holdout.method == "random":
        return f"hash({', '.join(map(identifier, roles.types))})"
    if holdout.by is None:  # a series is held out at its end
        return "NULL"
    by = identifier(holdout.by)
    return f"CASE WHEN {by} IS NOT NULL THEN hash({by}) END" if holdout.method == "group" else by
