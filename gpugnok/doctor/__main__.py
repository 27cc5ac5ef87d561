"""`python -m gpugnok.doctor DEVICE` runs only the kernel checks, as a target for sanitizers."""

import sys

from rich.console import Console

from gpugnok.doctor.examination import check_kernels
from gpugnok.kernels.discovery import find_gpus

if __name__ == "__main__":
    for gpu in find_gpus().usable.values():
        gpu.pooled = False
    sys.exit(not check_kernels(Console(), sys.argv[1] if len(sys.argv) > 1 else "cuda"))
