"""`gpugnok doctor`: what was found, what stands in the way of a GPU, and whether kernels agree."""

from gpugnok.doctor.examination import run

__all__ = ["run"]
