"""Linear models and PCA."""
