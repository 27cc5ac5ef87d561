"""Each module here has `checks(device)`, which holds one family's kernels to their twins."""
