"""Declarations of the passes over rows: what each takes and gives, but not how it runs.

Each op has a launcher in `gpugnok.kernels` and a CPU kernel in `gpugnok.fallback`.
"""
