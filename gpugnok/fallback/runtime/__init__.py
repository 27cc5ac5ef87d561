"""Compiling CPU kernels and running them on threads."""
