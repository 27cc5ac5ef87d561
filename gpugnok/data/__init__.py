"""Arrays and frames in, as tables that the engine can place."""
