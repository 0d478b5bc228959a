"""Reading one input, in any format, as Arrow batches."""
