"""A case in which several libraries fit one real table, and are compared on its held-out rows."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from bench.real_tables import Table
from bench.spec import CPU, Answer, Call, Case, Contender


def real_case(
    name: str,
    title: str,
    table: Table,
    models: Mapping[str, Callable[[], Any]],
    tolerances: Mapping[str, float],
) -> Case:
    """`models` makes each contender's estimator. Ours is under the name `CPU`."""

    def prepare(make: Callable[[], Any]) -> Call:
        X, y, _ = table.X, table.y, make()  # an absent table or library is reported here
        return lambda: make().fit(X, y)

    contenders = [
        Contender(who, "ours" if who == CPU else "peer", "host", partial(prepare, make))
        for who, make in models.items()
    ]

    def answer(model: Any) -> Answer:
        return Answer({}, quality=table.score(model))

    return Case(name, f"{title} on {table.title}", table, contenders, answer, tolerances)
