"""Placing rows, running ops on them, merging the results, and recovering from faults."""
