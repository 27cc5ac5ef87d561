"""Stored models and their training runs."""
