"""Passes that several model families use."""
