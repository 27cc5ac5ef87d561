"""Running statements and model functions."""
