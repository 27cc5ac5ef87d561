"""`python -m gpugnok.doctor DEVICE` runs only the kernel checks, as a target for sanitizers."""

import sys

from rich.console import Console

from gpugnok.doctor.examination import check_kernels

if __name__ == "__main__":
    sys.exit(not check_kernels(Console(), sys.argv[1] if len(sys.argv) > 1 else "cuda"))
