"""Where records come from, and how they are cut into blocks."""
