"""The kinds of table that the engine reads."""
