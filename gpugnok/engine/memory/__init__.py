"""Where rows are kept, and how they move."""
