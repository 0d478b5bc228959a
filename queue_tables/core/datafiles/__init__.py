"""Writing and reading Parquet data files, with checksums on every read."""
