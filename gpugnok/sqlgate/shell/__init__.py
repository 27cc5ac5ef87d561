"""The interactive shell, and results as text."""
