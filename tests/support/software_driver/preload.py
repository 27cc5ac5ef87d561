"""What the server of `isolated` does once, before it forks."""

from importlib import import_module

import gpugnok as gg
from tests.support.software_driver.linking import install

install()
for module in ("cupy", "pandas", "pytest", "gpugnok.doctor"):
    import_module(module)
for name in gg.__all__:
    getattr(gg, name)
