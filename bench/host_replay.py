"""Times the host's share of a GPU fit, with no card.

A fit runs once on the emulator, which records what it downloads. It is then run again through the
real CUDA runtime over a CuPy that does nothing but play those downloads back. So the time is
gpugnok's own Python and NumPy, without CuPy's or the driver's.

It is a process of its own, since it replaces CuPy, and it imports nothing from `bench`, so that it
can time another checkout. It reads a case's name from each line of its input, and answers in JSON.
"""

import ctypes
import json
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np

ROWS, WIDTH = 4096, 32
_ROUNDS = 20
# Addresses on the pretended card lie above any of the host's.
_CARD = 1 << 60


@cache
def _table() -> tuple[Any, Any]:
    generator = np.random.default_rng(0)
    X = generator.normal(size=(ROWS, WIDTH)).astype(np.float32)
    return X, X[:, :8].sum(axis=1) + 0.5 * generator.normal(size=ROWS) > 0


def _kmeans(gg: Any, iterations: int) -> Any:
    X, _ = _table()
    return gg.KMeans(8, init=X[:8], max_iter=iterations, tol=0, device="emulated").fit(X)


def _logistic(gg: Any, iterations: int) -> Any:
    return gg.LogisticRegression(max_iter=iterations, tol=0, device="emulated").fit(*_table())


def _boosting(gg: Any, trees: int) -> Any:
    model = gg.GradientBoostingClassifier(n_estimators=trees, max_depth=6, device="emulated")
    return model.fit(*_table())


#: A fit, the attribute that is checked, and two iteration counts whose times are subtracted.
CASES = {
    "kmeans": (_kmeans, "inertia_", 3, 23),
    "logistic": (_logistic, "coef_", 1, 6),
    "boosting": (_boosting, "feature_importances_", 2, 8),
}


def _nothing(*arguments: Any, **options: Any) -> None:
    return None


class _Handle:
    """A stream, an event, a block of memory, a pool or a loaded kernel."""

    ptr = _CARD
    __init__ = __call__ = __enter__ = __exit__ = synchronize = _nothing

    def itself(self, *arguments: Any) -> "_Handle":
        return self

    record = malloc = get_function = itself
    kernel = property(itself)

    def free_bytes(self) -> int:
        return 0


class _IdleCupy:
    def __init__(self) -> None:
        self.downloads: Iterator[bytes] = iter(())
        error = type("Error", (Exception,), {})
        runtime = SimpleNamespace(
            CUDARuntimeError=error,
            cudaDevAttrMultiProcessorCount=16,
            memcpyDefault=4,
            memcpyAsync=self._copy,
            getDevice=lambda: 0,
            getDeviceCount=lambda: 1,
            deviceGetAttribute=lambda which, index: 132,
            eventElapsedTime=lambda first, last: 1.0,
            streamQuery=lambda stream: 0,
            **dict.fromkeys(("setDevice", "memsetAsync", "streamSynchronize"), _nothing),
        )
        driver = SimpleNamespace(
            CUDADriverError=error,
            launchKernel=_nothing,
            occupancyMaxActiveBlocksPerMultiprocessor=lambda *_: 3,
        )
        self.cuda = SimpleNamespace(
            runtime=runtime,
            driver=driver,
            memory=SimpleNamespace(OutOfMemoryError=error),
            alloc_pinned_memory=partial(np.empty, dtype=np.uint8),
            Stream=type("Stream", (_Handle,), {"null": _Handle()}),
            **dict.fromkeys(("Memory", "MemoryPool"), _Handle),
        )
        self.RawModule = _Handle

    def _copy(self, target: int, source: int, nbytes: int, kind: int, stream: int) -> None:
        if target < _CARD:
            content = next(self.downloads)
            if len(content) != nbytes:
                raise RuntimeError("the replay has left the recorded fit's path")
            ctypes.memmove(target, content, nbytes)


class _Replayer:
    def __init__(self) -> None:
        self._cupy = _IdleCupy()
        stand_ins: dict[str, Any] = {"cupy": self._cupy, "cupy.cuda": self._cupy.cuda}
        sys.modules.update(stand_ins)
        import gpugnok

        # The baseline keeps these modules elsewhere.
        moved = Path(gpugnok.__file__).with_name("kernels").joinpath("runtime").is_dir()
        home = "gpugnok.kernels.runtime" if moved else "gpugnok.kernels"
        cupy_device = import_module(f"{home}.cupy_device" if moved else f"{home}.cupy_runtime")

        gpugnok.set_config(on_fault="raise")
        self._gg, self._card = gpugnok, cupy_device.CudaDevice(0)
        mock.patch.object(self._card, "free_bytes", lambda: 1 << 36).start()
        mock.patch(f"{home}.nvrtc.cubin_file", _nothing).start()
        self._recordings: dict[tuple[Any, int], list[bytes]] = {}

    def _record(self, fit: Callable[[], Any]) -> list[bytes]:
        from gpugnok.kernels.emulator.device import EmulatedQueue

        downloads, download = [], EmulatedQueue.download

        def noting(queue: Any, host: Any, source: Any) -> None:
            download(queue, host, source)
            downloads.append(ctypes.string_at(host.ctypes.data, source.nbytes))

        with mock.patch.object(EmulatedQueue, "download", noting):
            fit()
        return downloads

    def measure(self, case: str) -> dict[str, Any]:
        """An iteration's waits and CPU seconds, from the quickest short and long fits."""
        fit, checked, *limits = CASES[case]
        for limit in limits:
            if (case, limit) not in self._recordings:
                self._recordings[case, limit] = self._record(partial(fit, self._gg, limit))
        seconds, models = dict.fromkeys(limits, float("inf")), {}
        with mock.patch("gpugnok.engine.devices._allowed", lambda *_: [self._card]):
            for limit in limits * _ROUNDS:
                self._cupy.downloads = iter(self._recordings[case, limit])
                began = time.thread_time()
                models[limit] = fit(self._gg, limit)
                seconds[limit] = min(seconds[limit], time.thread_time() - began)
        short, long = limits
        done = {limit: int(np.max(model.n_iter_)) for limit, model in models.items()}
        waits = {limit: m.report_.to_dict()["traffic"]["syncs"] for limit, m in models.items()}
        added = done[long] - done[short]
        return {
            "seconds": (seconds[long] - seconds[short]) / added,
            "waits": (waits[long] - waits[short]) / added,
            "result": np.asarray(getattr(models[long], checked)).tolist(),
        }


def main() -> None:
    warnings.simplefilter("ignore")  # the fits stop before they converge
    replayer = _Replayer()
    for line in sys.stdin:
        print(json.dumps(replayer.measure(line.strip())), flush=True)


if __name__ == "__main__":
    main()
