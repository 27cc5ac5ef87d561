"""`python -m gpugnok.doctor DEVICE` runs only the kernel checks, as a target for sanitizers."""

import sys
from argparse import ArgumentParser

from rich.console import Console

from gpugnok.doctor.examination import check_kernels, run
from gpugnok.kernels.runtime.discovery import find_gpus

if __name__ == "__main__":
    parser = ArgumentParser(prog="python -m gpugnok.doctor")
    parser.add_argument("device", nargs="?", default="cuda")
    parser.add_argument("--jobs", type=int, default=1, help="processes that run checks at once")
    parser.add_argument("--all", action="store_true", help="do all that `gpugnok doctor` does")
    given = parser.parse_args()
    if given.jobs < 1:
        parser.error("--jobs must be at least 1")
    if given.all:
        sys.exit(not run(Console(), given.jobs))
    for gpu in find_gpus().usable.values():
        gpu.pooled = False
    sys.exit(not check_kernels(Console(), given.device, given.jobs))
