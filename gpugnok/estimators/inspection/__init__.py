"""Looking into a fitted model: its trees, and the reasons for its predictions."""
