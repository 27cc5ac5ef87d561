"""The training loops: plain functions over `Partitions`, with small solves in float64."""
