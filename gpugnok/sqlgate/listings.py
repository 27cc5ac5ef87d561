"""The tables that the gate's own statements return, made from catalog entries alone."""

import io
import json
from typing import Any

import pyarrow as pa
from pyarrow import json as arrow_json

from gpugnok.sqlgate.catalog import Version
from gpugnok.sqlgate.lexer import quote_string
from gpugnok.sqlgate.statements import Value

_FAULT = "{kind} on {device} after {iteration} iterations: {detail}"
_FACTS = {
    "model": pa.string(),
    "version": pa.int64(),
    "type": pa.string(),
    "rows": pa.int64(),
    "imputed_cells": pa.int64(),
    "iterations": pa.int64(),
    "converged": pa.bool_(),
    "partitions": pa.int64(),
    "devices": pa.string(),
    "seconds": pa.float64(),
    "run_id": pa.string(),
}


def created(version: Version) -> pa.Table:
    return _table([_facts(version)], _FACTS)


def shown(versions: list[Version]) -> pa.Table:
    rows = [
        _facts(version) | {"signature": _signature(version), "created": version.definition.created}
        for version in versions
    ]
    names = ("model", "version", "type", "signature", "rows", "created")
    return _table(rows, {name: _FACTS.get(name, pa.string()) for name in names})


def described(version: Version) -> pa.Table:
    definition = version.definition
    report = definition.report
    options = (f"{key} = {_literal(value)}" for key, value in definition.options.items())
    facts = _facts(version) | {
        "created": definition.created,
        "signature": _signature(version),
        "options": ", ".join(options),
        "query": definition.query,
        "loss": ", ".join(f"{loss:.7g}" for loss in report["loss"]),
    }
    for number, partition in enumerate(report["partitions"]):
        facts[f"partition {number}"] = f"{partition['rows']} rows on {partition['device']}"
    for number, fault in enumerate(report["faults"]):
        facts[f"fault {number}"] = _FAULT.format(**fault)
    rows = [
        {"property": name, "value": value if isinstance(value, str) else json.dumps(value)}
        for name, value in facts.items()
    ]
    return _table(rows, {"property": pa.string(), "value": pa.string()})


def nothing() -> pa.Table:
    return _table([], {})


def _facts(version: Version) -> dict[str, Any]:
    definition = version.definition
    report = definition.report
    devices = dict.fromkeys(partition["device"] for partition in report["partitions"])
    return {
        "model": definition.name,
        "version": version.number,
        "type": definition.type,
        "rows": report["rows"],
        "imputed_cells": definition.imputed_cells,
        "iterations": report["iterations"],
        "converged": report["converged"],
        "partitions": len(report["partitions"]),
        "devices": ", ".join(devices),
        "seconds": round(report["seconds"], 6),
        "run_id": report["run_id"],
    }


def _signature(version: Version) -> str:
    definition = version.definition
    pairs = zip(definition.arguments, definition.features.values(), strict=True)
    arguments = ", ".join(f"{name} {sql_type}" for name, sql_type in pairs)
    return f"({arguments}) RETURNS {definition.returns}"


def _literal(value: Value) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_literal, value))}]"
    return quote_string(value) if isinstance(value, str) else json.dumps(value)


def _table(rows: list[dict[str, Any]], columns: dict[str, pa.DataType]) -> pa.Table:
    schema = pa.schema(columns.items())
    if not rows:
        return pa.Table.from_batches([], schema)
    # Arrow imports pandas to convert Python objects, which takes longer than all of SHOW MODELS.
    lines = "\n".join(json.dumps({name: row[name] for name in columns}) for row in rows).encode()
    return arrow_json.read_json(
        io.BytesIO(lines),
        arrow_json.ReadOptions(block_size=len(lines) + 1),
        arrow_json.ParseOptions(explicit_schema=schema),
    )
