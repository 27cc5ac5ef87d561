"""Each module here defines one `WORKLOAD`, which goes by the module's name."""

import pkgutil
from importlib import import_module

from bench.spec import Workload


def names() -> list[str]:
    return sorted(module.name for module in pkgutil.iter_modules(__path__))


def load(name: str) -> Workload:
    return import_module(f"{__name__}.{name}").WORKLOAD
