"""Reading a table in many processes: one plans splits from the metadata, and any other can read them."""
