"""Creating and altering a table's columns, options and buckets."""
