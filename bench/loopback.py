"""A Dask scheduler and workers on this machine, started as a user starts them.

Left to its defaults, Dask listens on every interface and probes an outside address.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Self

PRIVATE = ("--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0")
_STARTING_SECONDS = 120


class LoopbackCluster:
    def __init__(self, threads: int = 1, environment: Mapping[str, str] | None = None) -> None:
        """`threads` are each worker's. With TLS in the `environment`, this process needs it too."""
        from distributed import Client

        self._folder = tempfile.TemporaryDirectory(prefix="gpugnok-cluster-")
        self.folder, self._threads = Path(self._folder.name), threads
        paths = [str(Path(__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
        self._environment = {
            **os.environ,
            **(environment or {}),
            "PYTHONPATH": os.pathsep.join(paths),
        }
        #: Each live worker's process, by its address.
        self.workers: dict[str, subprocess.Popen[bytes]] = {}
        self._processes: list[subprocess.Popen[bytes]] = []
        self.client: Any = None
        try:
            file = self.folder / "scheduler.json"
            protocol = "tls" if any("TLS" in name for name in environment or ()) else "tcp"
            options = "--port", "0", "--protocol", protocol, "--scheduler-file", str(file)
            self.scheduler = self._start("scheduler", *options)
            self._until(lambda: file.exists() and file.read_text().endswith("}"))
            self.address: str = json.loads(file.read_text())["address"]
            self.client = Client(self.address, set_as_default=False)
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def scale(self, count: int) -> None:
        """Start workers, or kill the last, and wait until the scheduler agrees."""
        for address in list(self.workers)[count:]:
            self.kill(address)
        options = (
            "--no-nanny",
            "--nthreads",
            str(self._threads),
            "--local-directory",
            str(self.folder),
        )
        new = [
            self._start("worker", self.address, *options) for _ in range(count - len(self.workers))
        ]
        self._until(lambda: len(self.client.nthreads()) == count)
        for address, number in self.client.run(os.getpid).items():
            self.workers.update((address, process) for process in new if process.pid == number)

    def kill(self, address: str) -> None:
        process = self.workers.pop(address)
        process.kill()
        process.wait()

    def close(self) -> None:
        if self.client is not None:
            self.client.close()
        for process in reversed(self._processes):
            process.kill()
            process.wait()
        self._folder.cleanup()

    def _start(self, role: str, *options: str) -> subprocess.Popen[bytes]:
        command = [sys.executable, "-m", "dask", role, *options, *PRIVATE]
        with (self.folder / "log").open("ab") as log:
            process = subprocess.Popen(command, stdout=log, stderr=log, env=self._environment)
        self._processes.append(process)
        return process

    def _until(self, ready: Callable[[], bool]) -> None:
        end = time.monotonic() + _STARTING_SECONDS
        while not ready():
            if time.monotonic() > end:
                raise RuntimeError(f"Dask did not start:\n{(self.folder / 'log').read_text()}")
            time.sleep(0.05)
