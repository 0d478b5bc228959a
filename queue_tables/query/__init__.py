"""Reading a whole table: now, as it was, between two points, or as metadata."""
