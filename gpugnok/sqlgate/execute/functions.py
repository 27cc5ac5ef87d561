"""Models as SQL functions: `name(…)`, `name_proba(…)`, and the table functions that take a name.

Each is a temporary macro over one of a few Python functions. A Python function for each model
would not do: DuckDB shares those among all connections to a file, and loses track of them in a
rollback. A macro is declared from the catalog entry alone, and only once a statement, a view or a
user's macro calls it. The model itself loads at its first call.
"""

import secrets
import threading
from collections.abc import Callable, Iterable
from functools import partial
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from gpugnok.data.sql_text import identifier, literal, select
from gpugnok.errors import InputError, StatementWarning, warn, without_row_numbers
from gpugnok.estimators.registry import model_types
from gpugnok.estimators.shared.tasks import CLASSIFICATION, FORECASTING
from gpugnok.sqlgate.catalog import listings, runs
from gpugnok.sqlgate.catalog.definition import Definition
from gpugnok.sqlgate.catalog.store import Catalog, Version
from gpugnok.sqlgate.execute import expressions
from gpugnok.sqlgate.execute.database import Database
from gpugnok.sqlgate.parse.calls import LISTINGS
from gpugnok.sqlgate.parse.lexer import called_names, fold
from gpugnok.sqlgate.parse.misuse import PROBA, refuse_misuse
from gpugnok.sqlgate.parse.positions import StatementError
from gpugnok.sqlgate.parse.statements import Forwarded, Span

if TYPE_CHECKING:
    from gpugnok.sqlgate.execute.scoring import StoredModel

# Calls that DuckDB's parser or the gate rewrites, and that none of DuckDB's tables list.
_UNLISTED_BUILT_INS = ("construct_array", "date", "ifnull", "predict", "try", "unlist")
_TRANSACTION_ENDS = ("COMMIT", "END", "ROLLBACK", "ABORT")
_BRING_DEFINITIONS = ("ATTACH", "IMPORT")
_DEFINITIONS = (
    "SELECT view_name, sql FROM duckdb_views() WHERE NOT internal UNION ALL"
    " SELECT function_name, macro_definition FROM duckdb_functions() WHERE NOT internal"
)


class ModelFunctions:
    def __init__(self, database: Database, catalog: Catalog) -> None:
        self._database = database
        self._catalog = catalog
        #: The functions that statements, views and macros call: those that may be models.
        self._called: set[str] = set()
        self._knows_definitions = False
        # Each name that ever had a macro: its version's id, 0 if dropped, None if unknown.
        self._declared: dict[str, int | None] = {}
        self._with_proba: set[str] = set()
        self._versions: dict[int, Version] = {}
        self._loaded: dict[int, StoredModel] = {}
        self._loading = threading.Lock()  # DuckDB scores on many threads

        self._prefix = prefix = f"gpugnok_{secrets.token_hex(4)}"
        database.add_function(f"{prefix}_value", partial(self._score, False), "DOUBLE")
        database.add_function(f"{prefix}_values", partial(self._score, True), "DOUBLE[]")
        database.add_function(f"{prefix}_table", self._table_query, "VARCHAR")
        self._tables: dict[str, tuple[str, Callable[..., str]]] = {
            "training_runs": ("", lambda: runs.listed(catalog).to_sql()),
            "models": ("", lambda: listings.shown(catalog.current()).to_sql()),
            "model_versions": ("model", self._history),
            "evaluate": ("model", self._evaluate),
            "weights": ("model", self._weights),
            "trials": ("model", self._trials),
            "forecast": ("model, h, level := 0.95", self._forecast),
        }
        for name, (parameters, _) in self._tables.items():
            given = [literal(name), *filter(None, parameters.partition(" :=")[:1])]
            database.execute(
                f"CREATE TEMP MACRO {LISTINGS.get(name, name)}({parameters}) AS TABLE"
                f" FROM query({prefix}_table({', '.join(given)}))"
            )

    def prepare(self, statement: Forwarded) -> None:
        """Bring the macros that it may call in line with the catalog, which others may change."""
        if statement.verb in _TRANSACTION_ENDS:
            # A failed transaction accepts nothing but its end, and a rollback undoes macros too.
            self._declared = dict.fromkeys(self._declared)
            return
        refuse_misuse(statement, self._catalog)
        self._note([statement.text])
        if not self._knows_definitions and self._catalog.read("SELECT 1 FROM models LIMIT 1"):
            self._note(text for _, text in self._database.execute(_DEFINITIONS) if text)
            self._knows_definitions = True
        self._knows_definitions &= statement.verb not in _BRING_DEFINITIONS
        if statement.verb == "IMPORT":  # its views may call any model
            self._called.update(self._catalog.names())
        current = self._catalog.current_ids(self._called)
        for key in sorted(current.keys() | self._declared.keys()):
            if self._declared.get(key) != current.get(key, 0):
                self._declare(key, self._catalog.find(key))
        in_use = set(self._declared.values())
        self._versions = {id_: item for id_, item in self._versions.items() if id_ in in_use}
        self._loaded = {id_: item for id_, item in self._loaded.items() if id_ in in_use}

    def check_name_is_free(self, name: Span) -> None:
        """A macro would hide another function without a word."""
        key = fold(name.text)
        models = self._catalog.current_ids([key, key + PROBA, key.removesuffix(PROBA)])
        if key in models:
            return
        for other in models:
            cause = f"{max(key, other)!r} gives the probabilities of model {min(key, other)!r}"
            raise StatementError(f"{cause}; choose another name", name.offset)
        own = [f"{model}{ending}" for model in self._declared for ending in ("", PROBA)]
        for taken in self._reserved(key):
            if taken not in own:
                cause = f"{taken!r} is already a SQL function or keyword; choose another name"
                raise StatementError(cause, name.offset)

    def callers(self, name: str) -> str:
        """The views and macros that call a model's function, as a message lists them."""
        own = {fold(name), fold(name) + PROBA}
        found = self._database.execute(_DEFINITIONS)
        return ", ".join(repr(user) for user, text in found if own & called_names(text or ""))

    def warn_of_new_arguments(self, before: Definition, after: Definition) -> None:
        """If arguments have changed places, or others have come while something calls the model."""
        old, new = ([*map(fold, entry.arguments)] for entry in (before, after))
        has_moved = any(name in old and old.index(name) != at for at, name in enumerate(new))
        if old != new and ((callers := self.callers(after.name)) or has_moved):
            named = ", ".join(f"{name} := …" for name in after.arguments[:2])
            warn(
                f"the arguments of model {after.name!r} were ({', '.join(before.arguments)}), and"
                f" are now ({', '.join(after.arguments)}). Calls that pass them by position must"
                f" change{callers and ', so look at '}{callers}; named arguments, as in"
                f" {after.name}({named}), hold in any order",
                StatementWarning,
            )

    def is_users(self, name: str) -> bool:
        """Whether a model or a macro has this name, and so goes before a function of the gate."""
        return bool(self._catalog.current_ids([name]) or self._reserved(name))

    def query(self, function: str, version: Version, **arguments: Any) -> str:
        """SQL for a table function's rows, for any version of a model."""
        return self._tables[function][1](version, **arguments)

    def _reserved(self, key: str) -> list[str]:
        found = self._database.execute(
            "SELECT lower(function_name) AS name FROM duckdb_functions() WHERE name IN ($1, $2)"
            " UNION ALL SELECT keyword_name FROM duckdb_keywords()"
            " WHERE keyword_name = $1 AND keyword_category <> 'unreserved'",
            key,
            key + PROBA,
        )
        return [name for (name,) in found] + [key] * (key in _UNLISTED_BUILT_INS)

    def _note(self, texts: Iterable[str]) -> None:
        names = {name for text in texts for name in called_names(text)}
        self._called |= names | {name.removesuffix(PROBA) for name in names}

    def _declare(self, key: str, version: Version | None) -> None:
        for name in (key, key + PROBA)[: 1 + (key in self._with_proba)]:
            self._database.execute(f"DROP MACRO IF EXISTS temp.main.{identifier(name)}")
        self._declared[key] = 0
        if version is None:
            return
        definition = version.definition
        arguments = [identifier(name) for name in definition.arguments]
        given = ", ".join([str(version.id), *expressions.features(definition, arguments)])
        value, values = (f"{self._prefix}_{part}({given})" for part in ("value", "values"))
        bodies = {key: expressions.prediction(definition, value, values)}
        if definition.type not in model_types():
            cause = f"model {definition.name!r} of type {definition.type!r} needs a newer gpugnok"
            bodies[key] = f"error({literal(cause)})"
        elif definition.task == FORECASTING:
            bodies[key] = f"error({literal(forecasts_only(definition.name))})"
        elif definition.task == CLASSIFICATION:
            bodies[key + PROBA] = expressions.probabilities(definition, values)
            self._with_proba.add(key)
        for name, body in bodies.items():
            self._database.execute(
                f"CREATE OR REPLACE TEMP MACRO {identifier(name)}({', '.join(arguments)}) AS {body}"
            )
        self._versions[version.id] = version
        self._declared[key] = version.id

    def _score(self, as_list: bool, ids: pa.ChunkedArray, *columns: pa.ChunkedArray) -> pa.Array:
        from gpugnok.sqlgate.execute.scoring import as_lists

        model = self._model(self._versions[ids[0].as_py()])
        rows = pa.Table.from_arrays(list(columns), names=model.features)
        with without_row_numbers(f"{model.definition.name}(…): "):
            return as_lists(model.outputs(rows).vector) if as_list else pa.array(model.value(rows))

    def _table_query(self, *columns: pa.ChunkedArray) -> pa.Array:
        """SQL that gives a table function's rows. DuckDB asks while binding, so views work too."""
        function, *given = (column[0].as_py() for column in columns)
        if given and not isinstance(given[0], str):
            raise InputError(f"{function} takes a model's name as a string: {function}('name')")
        versions = [self._catalog.require(name) for name in given[:1]]
        query = self._tables[function][1](*versions, *given[1:])
        return pa.array([query] * len(columns[0]))

    def _evaluate(self, version: Version) -> str:
        from gpugnok.sqlgate.execute.evaluating import stored

        return stored(version.definition, "evaluate")

    def _history(self, version: Version) -> str:
        return listings.history(self._catalog.versions(version.definition.name), version).to_sql()

    def _weights(self, version: Version) -> str:
        from gpugnok.sqlgate.execute.weights import weights

        return select(weights(self._model(version)))

    def _trials(self, version: Version) -> str:
        if not version.definition.trials:
            cause = f"model {version.definition.name!r} did not come from a search"
            raise InputError(f"{cause}; write GRID(…) for an option's value, or give cv")
        return select(version.definition.trials)

    def _forecast(self, version: Version, h: Any, level: Any = 0.95) -> str:
        from gpugnok.sqlgate.execute.series import forecast

        return select(forecast(self._model(version), h, level))

    def _model(self, version: Version) -> "StoredModel":
        from gpugnok.sqlgate.execute.transfer import load

        with self._loading:
            if version.id not in self._loaded:
                # A call brings at most 2,048 rows: too few to pay for a trip to a device.
                self._loaded[version.id] = model = load(self._catalog, version, "cpu")
                model.estimator.partitions = 1
            return self._loaded[version.id]


def forecasts_only(name: str) -> str:
    return f"model {name!r} forecasts its own series; use forecast({literal(name)}, h)"
