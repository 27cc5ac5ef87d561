"""A loopback cluster whose processes are forked from one that has already imported the libraries.

Importing them takes a worker longer than most tests do.
"""

import multiprocessing
import os
import sys
from multiprocessing import forkserver
from unittest import mock

from bench.loopback import PRIVATE, LoopbackCluster

# Those that are not installed are passed over.
_IMPORTED = [
    "bench.loopback",
    "dask.cli",
    "dask.dataframe",
    "distributed.cli.dask_scheduler",
    "distributed.cli.dask_worker",
    "gpugnok.engine.cluster.shard_actor",
    "gpugnok.algos.tree.boosting",
    "pyarrow.parquet",
    "pytest",
    "scipy.linalg",
    "scipy.sparse",
    "xgboost",
]
# The process's own fork server belongs to the software driver.
_server = forkserver.ForkServer()
_server.set_forkserver_preload(_IMPORTED)


class _Process(multiprocessing.get_context("forkserver").Process):
    """With the methods of `Popen` that the tests use."""

    def send_signal(self, number):
        os.kill(self.pid, number)

    def wait(self, seconds=None):
        self.join(seconds)
        assert self.exitcode is not None


def _main(arguments, environment, log):
    import dask.cli

    with log.open("ab") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    os.environ.update(environment)
    dask.config.update(dask.config.config, dask.config.collect_env(environment))
    sys.argv = ["dask", *arguments]
    dask.cli.run_cli()


class ForkedCluster(LoopbackCluster):
    def _start(self, role, *options):
        shared = {k: v for k, v in self._environment.items() if not k.startswith("DASK_")}
        with mock.patch.dict(os.environ, shared):
            _server.ensure_running()
        arguments = [role, *options, *PRIVATE], self._environment, self.folder / "log"
        process = _Process(target=_main, args=arguments, daemon=True)
        with mock.patch.object(
            forkserver, "connect_to_new_process", _server.connect_to_new_process
        ):
            process.start()
        self._processes.append(process)
        return process
