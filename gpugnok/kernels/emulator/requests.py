"""Counts of what emulated kernels ask of memory. requests.cpp holds the model of the hardware.

with counting() as counts:
    KMeans(8, device="emulated").fit(X)
print(counts.table(len(X)))
"""

import ctypes
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from gpugnok.kernels.emulator import compiler
from gpugnok.kernels.runtime.kernel import Kernel

_ACCESSES = ("load", "store", "atomic")


class AccessSite(NamedTuple):
    """The requests from one place in a kernel's code. Mirrors `Counts` in requests.cpp."""

    offset: int
    shared: int
    access: int
    bytes: int
    requests: int
    lanes: int
    #: Sectors of global memory, or wavefronts of shared memory.
    cost: int
    #: The cost if the same bytes were contiguous, or in different banks.
    least: int
    #: Atomics that went to the same address as another lane's in their request.
    collisions: int


class RequestTotals(NamedTuple):
    sectors: float
    least_sectors: float
    wavefronts: float
    least_wavefronts: float
    global_atomics: float
    global_collisions: float
    shared_atomics: float
    shared_collisions: float


@dataclass
class Counts:
    """The requests of each launch, in order."""

    launches: list[tuple[Kernel, list[AccessSite]]] = field(default_factory=list)

    def totals(self, *names: str) -> RequestTotals:
        """The sums over all launches of the kernels with these names, or of every kernel."""
        chosen = [sites for kernel, sites in self.launches if not names or kernel.name in names]
        if not chosen:
            raise LookupError(f"no launch of {' or '.join(names) or 'a kernel'} was counted")
        costs, atomics = [], []
        for shared in (False, True):
            sites = [site for launch in chosen for site in launch if site.shared == shared]
            costs += [sum(site.cost for site in sites), sum(site.least for site in sites)]
            lanes = sum(site.lanes for site in sites if _ACCESSES[site.access] == "atomic")
            atomics += [lanes, sum(site.collisions for site in sites)]
        return RequestTotals(*costs, *atomics)

    def table(self, rows: int) -> str:
        """Each kernel's counts for one row of one launch, and its most wasteful lines."""
        names = [kernel.name for kernel, _ in self.launches]
        titles = ("sectors (least)", "wavefronts (least)", "global atomics", "shared atomics")
        lines = [
            f"{'a row, a launch':24}{'launches':>8}" + "".join(f"{t:>20}" for t in titles),
            " " * 72 + f"{'(collisions)':>20}" * 2,
        ]
        for name in dict.fromkeys(names):
            each = rows * names.count(name)
            values = [total / each for total in self.totals(name)]
            pairs = (f"{values[at]:.2f} ({values[at + 1]:.2f})" for at in range(0, len(values), 2))
            lines.append(f"{name:24}{names.count(name):8}" + "".join(f"{p:>20}" for p in pairs))
            lines += self._waste(name, each)
        return "\n".join(lines)

    def _waste(self, name: str, rows: int) -> Iterator[str]:
        excess: dict[tuple[Kernel, int, str], int] = {}
        for kernel, sites in self.launches:
            for site in sites if kernel.name == name else ():
                unit = "wavefronts" if site.shared else "sectors"
                what = f"{unit} in {site.bytes}-byte {_ACCESSES[site.access]}s"
                key = kernel, site.offset, what
                excess[key] = excess.get(key, 0) + site.cost - site.least
        for (kernel, offset, what), cost in sorted(excess.items(), key=lambda at: -at[1])[:4]:
            if cost >= 0.05 * rows:
                yield f"    +{cost / rows:.2f} {what} at {_source_lines(kernel, offset)}"


def _source_lines(kernel: Kernel, offset: int) -> str:
    """The line that called a hook, and then the lines that it was inlined into."""
    command = ["addr2line", "-i", "-e", str(compiler.library_file(kernel, True)), hex(offset - 1)]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    return " < ".join(Path(line).name.split()[0] for line in lines)


def take_sites(library: ctypes.CDLL) -> list[AccessSite]:
    """The counts of the launch that this library has just run."""
    first = ctypes.POINTER(ctypes.c_uint64 * len(AccessSite._fields))()
    return [AccessSite(*first[i]) for i in range(library.take_counts(ctypes.byref(first)))]


#: The counts that launches now add to, from any thread.
active: list[Counts] = []


@contextmanager
def counting() -> Iterator[Counts]:
    """Count the launches that run inside. A queued launch runs when something waits for it."""
    active.append(Counts())
    try:
        yield active[-1]
    finally:
        active.pop()
