"""Models as SQL functions: `name(…)` and `weights('name')`.

Each is a temporary macro over one of a few Python functions. A Python function for each model
would not do: DuckDB shares those among all connections to a file, and loses track of them in a
rollback. A macro is declared from the catalog entry alone, so a model loads at its first call.
"""

import json
import re
import secrets
import threading
from typing import Any

import pyarrow as pa

from gpugnok.errors import InputError
from gpugnok.sqlgate.catalog import Catalog, Version
from gpugnok.sqlgate.database import UNSUPPORTED_FUNCTIONS, Database
from gpugnok.sqlgate.lexer import fold, quote_name, quote_string
from gpugnok.sqlgate.model_types import MODEL_TYPES, model_type
from gpugnok.sqlgate.positions import StatementError
from gpugnok.sqlgate.statements import Span

# Calls that DuckDB's parser rewrites, and that none of its tables list.
_UNLISTED_BUILT_INS = ("construct_array", "date", "ifnull", "try", "unlist")


class ModelFunctions:
    def __init__(self, database: Database, catalog: Catalog) -> None:
        self._database = database
        self._catalog = catalog
        # Each name that ever had a macro: its version's id, 0 if dropped, None if unknown.
        self._declared: dict[str, int | None] = {}
        self._versions: dict[int, Version] = {}
        self._loaded: dict[int, Any] = {}
        self._loading = threading.Lock()  # DuckDB scores on many threads

        prefix = f"gpugnok_{secrets.token_hex(4)}"
        predictions = sorted({kind.prediction for kind in MODEL_TYPES.values()})
        self._scorers = {name: f"{prefix}_score{n}" for n, name in enumerate(predictions)}
        for prediction, scorer in self._scorers.items():
            database.add_function(scorer, self._score, prediction)
        database.add_function(f"{prefix}_weights", self._weights_query, "VARCHAR")
        database.execute(
            f"CREATE TEMP MACRO weights(model) AS TABLE FROM query({prefix}_weights(model))"
        )

    def refresh(self) -> None:
        """Bring the macros in line with the catalog, which any process may have changed."""
        current = self._catalog.current_ids()
        for key in sorted(current.keys() | self._declared.keys()):
            if self._declared.get(key) != current.get(key, 0):
                self._declare(key, self._catalog.find(key))
        in_use = set(self._declared.values())
        self._versions = {id_: item for id_, item in self._versions.items() if id_ in in_use}
        self._loaded = {id_: item for id_, item in self._loaded.items() if id_ in in_use}

    def transaction_ended(self) -> None:
        """A rollback undoes changes to macros too, so none can be trusted."""
        self._declared = dict.fromkeys(self._declared)

    def check_name_is_free(self, name: Span) -> None:
        """A macro would hide a built-in function without a word."""
        key = fold(name.text)
        if self._declared.get(key):
            return
        if key in (*UNSUPPORTED_FUNCTIONS, *_UNLISTED_BUILT_INS) or self._database.execute(
            "SELECT 1 FROM duckdb_functions() WHERE lower(function_name) = $1 UNION ALL SELECT 1"
            " FROM duckdb_keywords() WHERE keyword_name = $1 AND keyword_category <> 'unreserved'",
            key,
        ):
            cause = f"{name.text!r} is already a SQL function or keyword; choose another name"
            raise StatementError(cause, name.offset)

    def _declare(self, key: str, version: Version | None) -> None:
        if version is None:
            self._database.execute(f"DROP MACRO IF EXISTS temp.main.{quote_name(key)}")
            self._declared[key] = 0
            return
        definition = version.definition
        arguments = [quote_name(name) for name in definition.arguments]
        if definition.type in MODEL_TYPES:
            scorer = self._scorers[MODEL_TYPES[definition.type].prediction]
            # Always DOUBLE, whatever the signature: a cast to INTEGER would round 2.7 unseen.
            values = ", ".join(f"CAST({name} AS DOUBLE)" for name in arguments)
            body = f"CAST({scorer}({version.id}, {values}) AS {definition.returns})"
        else:
            cause = f"model {definition.name!r} of type {definition.type!r} needs a newer gpugnok"
            body = f"error({quote_string(cause)})"
        self._database.execute(
            f"CREATE OR REPLACE TEMP MACRO {quote_name(definition.name)}"
            f"({', '.join(arguments)}) AS {body}"
        )
        self._versions[version.id] = version
        self._declared[key] = version.id

    def _score(self, version_ids: pa.ChunkedArray, *columns: pa.ChunkedArray) -> pa.Array:
        version = self._versions[version_ids[0].as_py()]
        rows = pa.Table.from_arrays(list(columns), names=list(version.definition.features))
        try:
            return pa.array(self._estimator(version).predict(rows))
        except InputError as error:
            # The estimator counts rows within this batch, which means nothing to the caller.
            cause = re.sub(r", first in row [0-9,]*[0-9]", "", str(error))
            raise InputError(f"{version.definition.name}(…): {cause}") from None

    def _weights_query(self, names: pa.ChunkedArray) -> pa.Array:
        """SQL that gives the weights. DuckDB asks for it while binding, so views work too."""
        name = names[0].as_py()
        if not isinstance(name, str):
            raise InputError("weights takes a model's name as a string: weights('name')")
        version = self._catalog.require(name)
        columns = model_type(version.definition.type).weights(self._estimator(version))
        selected = ", ".join(
            f"unnest(CAST({quote_string(json.dumps(values))}::JSON AS {sql_type}[]))"
            f" AS {quote_name(column)}"
            for column, sql_type, values in columns
        )
        return pa.array([f"SELECT {selected}"] * len(names))

    def _estimator(self, version: Version) -> Any:
        from gpugnok.estimators.loading import from_bytes

        with self._loading:
            if version.id not in self._loaded:
                # A call brings at most 2,048 rows: too few to pay for a trip to a device.
                self._loaded[version.id] = from_bytes(self._catalog.model_file(version), "cpu")
            return self._loaded[version.id]
