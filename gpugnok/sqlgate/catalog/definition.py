"""All that can be said of a model without loading it. The catalog and the model's file hold it."""

import re
from dataclasses import dataclass, field, fields
from datetime import UTC, datetime
from typing import Any, Self, get_origin

# Types go into SQL as they are, so one that came from a file must be nothing but a type.
_PLAIN_TYPE = re.compile(r"[A-Z_]+( WITH TIME ZONE)?(\(\d+(, ?\d+)?\))?(\[\d*\])?")


@dataclass(frozen=True)
class Definition:
    name: str
    type: str
    #: classification, regression, clustering, projection or forecasting.
    task: str
    created: str
    #: Each column's SQL type, in the order of the arguments. For a forecast, the series' keys.
    features: dict[str, str]
    arguments: list[str]
    returns: str
    report: dict[str, Any]
    #: The SQL type and the expression of each feature that `TRANSFORM` makes from those columns.
    transform: dict[str, list[str]] = field(default_factory=dict)
    query: str = ""
    options: str = ""
    categorical: list[str] = field(default_factory=list)
    label: str | None = None
    label_type: str = "DOUBLE"
    weight: str | None = None
    time: str | None = None
    time_type: str = "BIGINT"
    classes: list[Any] = field(default_factory=list)
    #: Of two classes, the index of the positive one.
    positive: int = 1
    #: Of a projection.
    components: int = 0
    imputed_cells: int = 0
    dropped_rows: int = 0
    test_rows: int = 0
    #: What a naive model learns: each class's share of the rows, or the label's mean.
    prior: list[float] = field(default_factory=list)
    #: A network's permutation importances, which its weights alone do not tell.
    sensitivities: list[float] = field(default_factory=list)
    #: The rows of `evaluate('name')`.
    metrics: list[list[Any]] = field(default_factory=list)
    #: The columns of these two functions, with classes as indices.
    confusion_matrix: list[list[int]] = field(default_factory=list)
    roc_curve: list[list[float | None]] = field(default_factory=list)
    #: The columns of `trials('name')`: each a name, a SQL type and the values.
    trials: list[Any] = field(default_factory=list)

    @property
    def learnt_from(self) -> dict[str, str]:
        """The SQL type of each column that the estimator was fitted on."""
        return {name: sql_type for name, (sql_type, _) in self.transform.items()} or self.features

    @classmethod
    def restored(cls, stored: dict[str, Any]) -> Self:
        """Unknown keys are skipped. Raises KeyError, TypeError or ValueError for a bad entry."""
        entry = cls(**{item.name: stored[item.name] for item in fields(cls) if item.name in stored})
        for item in fields(cls):
            kind: Any = item.type
            kind = get_origin(kind) if get_origin(kind) in (list, dict) else kind
            if not isinstance(getattr(entry, item.name), kind):
                raise TypeError(f"{item.name} is of the wrong type")
        types = [*entry.features.values(), *(sql_type for _, sql_type, _ in entry.trials)]
        for name in (entry.returns, entry.label_type, entry.time_type, *types):
            if not _PLAIN_TYPE.fullmatch(name):
                raise ValueError(f"{name!r} is not a type")
        if not all(isinstance(name, str) and name for name in entry.arguments):
            raise TypeError("an argument has no name")
        if len(entry.arguments) != len(entry.features):
            raise ValueError("the arguments do not fit the columns")
        return entry


def now() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
