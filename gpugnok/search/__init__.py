"""Searching for an estimator's best parameters."""
