"""A search's `scoring` and `refit`: its metrics, and how they choose the best candidate."""

from collections.abc import Callable, Mapping
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from gpugnok.errors import InputError
from gpugnok.estimators.shared import parameters

_LONE = "score"


class Selection(NamedTuple):
    #: Each metric's scoring, under its name in `cv_results_`.
    scorings: dict[str, Any]
    #: The metric that ranks the candidates. Of several, only `refit` can name it.
    metric: str | None
    #: The user's own choice, from `cv_results_`.
    choose: Callable[[dict[str, Any]], Any] | None

    @classmethod
    def of(cls, scoring: Any, refit: Any) -> "Selection":
        choose = refit if callable(refit) else None
        if not choose and not isinstance(refit, str):
            parameters.flag("refit", refit)
        if not isinstance(scoring, list | tuple | set | Mapping):
            return cls({_LONE: scoring}, _LONE, choose)
        names = list(scoring)
        if not names or not all(isinstance(n, str) for n in names) or len({*names}) < len(names):
            raise InputError(
                "scoring must be one scorer, a list of different scorers' names, or a dict from "
                f"names to scorers; not {scoring!r}"
            )
        if refit and not choose and refit not in names:
            raise InputError(
                f"with several metrics, refit must name the one that chooses the best model "
                f"({', '.join(map(repr, names))}), or be a function or False; not {refit!r}"
            )
        if not isinstance(scoring, Mapping):
            scoring = {
                name: name for name in (sorted(names) if isinstance(scoring, set) else names)
            }
        return cls(dict(scoring), refit if refit in names else None, choose)

    @property
    def watched(self) -> str:
        """The metric that progress is reported by."""
        return next(iter(self.scorings)) if self.metric is None else self.metric

    def best(self, table: dict[str, Any]) -> dict[str, Any]:
        """The `best_` attributes, as far as they are defined."""
        if self.choose:
            at, count = self.choose(table), len(table["params"])
            if not isinstance(at, Integral) or not 0 <= int(at) < count:
                raise InputError(f"refit must return a row from 0 to {count - 1}, not {at!r}")
            return {"best_index_": int(at), "best_params_": table["params"][int(at)]}
        if self.metric is None:
            return {}
        row = int(np.argmin(table[f"rank_test_{self.metric}"]))
        score = float(table[f"mean_test_{self.metric}"][row])
        return {"best_index_": row, "best_params_": table["params"][row], "best_score_": score}
