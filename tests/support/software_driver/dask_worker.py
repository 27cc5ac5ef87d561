"""For Dask's `distributed.worker.preload`: the worker gets two software cards."""

from tests.support.software_driver import Card, install

install(Card(), Card())
