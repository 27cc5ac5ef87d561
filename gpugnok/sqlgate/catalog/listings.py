"""The small tables that the gate makes itself, and those of them that need only the catalog."""

import io
import json
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self, TypeAlias

from gpugnok.data.sql_text import select
from gpugnok.sqlgate.catalog.definition import Definition
from gpugnok.sqlgate.catalog.store import Version

if TYPE_CHECKING:
    import pyarrow as pa

_ARROW_TYPES = {"VARCHAR": "string", "BIGINT": "int64", "DOUBLE": "float64", "BOOLEAN": "bool"}
_FAULT = "{kind} on {device} after {iteration} iterations: {detail}"
_TRIAL_RESULTS = 4  # the columns of `trials` after the options
_MOST_LOSSES = 40  # that DESCRIBE MODEL prints
_FACTS = {
    **{"model": "VARCHAR", "version": "BIGINT", "type": "VARCHAR", "task": "VARCHAR"},
    **dict.fromkeys(("rows", "test_rows", "dropped_rows", "imputed_cells", "iterations"), "BIGINT"),
    **{"converged": "BOOLEAN", "partitions": "BIGINT", "devices": "VARCHAR", "seconds": "DOUBLE"},
    "run_id": "VARCHAR",
}
METRICS = (
    *(("metric", "VARCHAR"), ("value", "DOUBLE"), ("baseline", "DOUBLE")),
    *(("evaluated_on", "VARCHAR"), ("rows", "BIGINT")),
)


@dataclass(frozen=True)
class Listing:
    """Rows of values that JSON can hold. It reads like an Arrow table, and imports nothing."""

    columns: tuple[tuple[str, str], ...]  # each a name and a SQL type
    rows: list[Any]

    @classmethod
    def of(cls, columns: dict[str, str], records: list[dict[str, Any]]) -> Self:
        return cls(tuple(columns.items()), [[row.get(name) for name in columns] for row in records])

    @property
    def column_names(self) -> list[str]:
        return [name for name, _ in self.columns]

    @property
    def num_rows(self) -> int:
        return len(self.rows)

    def slice(self, start: int, count: int) -> "Listing":
        return Listing(self.columns, self.rows[start : start + count])

    def to_sql(self) -> str:
        pairs = enumerate(self.columns)
        return select([(*column, [row[at] for row in self.rows]) for at, column in pairs])

    def to_arrow(self) -> "pa.Table":
        import pyarrow as pa
        from pyarrow import json as arrow_json

        schema = pa.schema([(name, _ARROW_TYPES[kind]) for name, kind in self.columns])
        if not self.rows:
            return pa.Table.from_batches([], schema)
        # To convert Python objects, Arrow would import pandas.
        records = (dict(zip(schema.names, row, strict=True)) for row in self.rows)
        lines = "\n".join(map(json.dumps, records)).encode()
        return arrow_json.read_json(
            io.BytesIO(lines),
            arrow_json.ReadOptions(block_size=len(lines) + 1),
            arrow_json.ParseOptions(explicit_schema=schema),
        )


Rows: TypeAlias = "Listing | pa.Table"
NOTHING = Listing((), [])


def created(version: Version) -> Listing:
    return Listing.of(_FACTS, [_facts(version)])


def shown(versions: list[Version]) -> Listing:
    names = ("model", "version", "type", "signature", "rows", "created")
    return Listing.of(
        {name: _FACTS.get(name, "VARCHAR") for name in names}, [*map(_facts, versions)]
    )


def history(versions: list[Version], in_use: Version) -> Listing:
    columns = {"version": "BIGINT", "in_use": "BOOLEAN", "created": "TIMESTAMPTZ"}
    rows = [
        (item.number, item == in_use, item.definition.created, _metrics(item.definition))
        for item in versions
    ]
    return Listing((*columns.items(), ("metrics", "MAP(VARCHAR, DOUBLE)")), rows)


def _metrics(definition: Definition) -> dict[str, float | None]:
    return {metric: value for metric, value, *_ in definition.metrics}


def described(version: Version, numbers: list[int]) -> Listing:
    definition = version.definition
    report = definition.report
    facts = _facts(version) | {
        "versions": ", ".join(map(str, numbers)),
        "label": definition.label and f"{definition.label} {definition.label_type}",
        "classes": ", ".join(map(_text, definition.classes)),
        "sample_weight": definition.weight,
        "time": definition.time and f"{definition.time} {definition.time_type}",
    }
    role = "series" if definition.task == "forecasting" else "column"
    for name, sql_type in definition.features.items():
        facts[f"{role} {name}"] = sql_type
    role = "feature" if definition.transform else role
    for name, sql_type in definition.learnt_from.items():
        is_category = role != "series" and (sql_type == "VARCHAR" or name in definition.categorical)
        made = definition.transform.get(name, [])[1:]
        facts[f"{role} {name}"] = ": ".join([sql_type + ", categorical" * is_category, *made])
    facts |= {"options": definition.options, "query": definition.query}
    if definition.trials:
        (_, _, ranks), *varied = definition.trials[:-_TRIAL_RESULTS]
        chosen = ", ".join(f"{name} = {_text(values[0])}" for name, _, values in varied)
        facts["search"] = chosen and f"{chosen}, the best of {len(ranks):,} trials"
    for metric, value, baseline, *evaluated in definition.metrics:
        facts["evaluated_on"] = "{} ({:,})".format(*evaluated)
        naive = "" if baseline is None else f" (baseline {baseline:.6g})"
        facts[f"metric {metric}"] = None if value is None else f"{value:.6g}{naive}"
    facts["loss"] = _curve(report["loss"])
    for number, partition in enumerate(report["partitions"]):
        worker = "" if partition["worker"] == "local" else f" of {partition['worker']}"
        facts[f"partition {number}"] = f"{partition['rows']} rows on {partition['device']}{worker}"
    for number, fault in enumerate(report["faults"]):
        facts[f"fault {number}"] = _FAULT.format(**fault)
    rows = [(name, _text(value)) for name, value in facts.items() if value not in (None, "")]
    return Listing((("property", "VARCHAR"), ("value", "VARCHAR")), rows)


def _facts(version: Version) -> dict[str, Any]:
    definition = version.definition
    report, classes = definition.report, definition.classes
    devices = dict.fromkeys(partition["device"] for partition in report["partitions"])
    return {
        "model": definition.name,
        "version": version.number,
        "type": definition.type,
        "task": definition.task,
        "rows": report["rows"],
        "test_rows": definition.test_rows,
        "dropped_rows": definition.dropped_rows,
        "imputed_cells": definition.imputed_cells,
        "iterations": report["iterations"],
        "converged": report["converged"],
        "partitions": len(report["partitions"]),
        "devices": ", ".join(devices),
        "seconds": round(report["seconds"], 6),
        "run_id": report["run_id"],
        "positive_class": _text(classes[definition.positive]) if len(classes) == 2 else None,
        "created": definition.created,
        "signature": _signature(definition),
    }


def _signature(definition: Definition) -> str | None:
    if definition.task == "forecasting":
        return None
    pairs = zip(definition.arguments, definition.features.values(), strict=True)
    arguments = ", ".join(f"{name} {sql_type}" for name, sql_type in pairs)
    return f"({arguments}) RETURNS {definition.returns}"


def _curve(losses: list[float]) -> str:
    """A long curve is thinned, and then each loss follows its iteration's number."""
    if len(losses) <= _MOST_LOSSES:
        return ", ".join(f"{loss:.7g}" for loss in losses)
    chosen = (point * (len(losses) - 1) // (_MOST_LOSSES - 1) for point in range(_MOST_LOSSES))
    return ", ".join(f"{at + 1}: {losses[at]:.7g}" for at in chosen)


def _text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value)
