"""Users' Parquet files, whose types are checked before their rows are read."""
