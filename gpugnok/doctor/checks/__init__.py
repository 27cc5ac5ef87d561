"""Each module here lists `CHECKS`, which hold one family's kernels to their CPU kernels."""
