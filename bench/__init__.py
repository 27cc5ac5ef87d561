"""gpugnok beside its floors and its peers. docs/benchmarks.md gives the method."""
