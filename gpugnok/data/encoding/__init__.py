"""From a source's columns to a model's."""

from gpugnok.data.encoding.schema import Category, Encoding

# Pickles from release 0.1.0 look for these here.
__all__ = ["Category", "Encoding"]
