"""Inference: choosing the columns of a table from the inputs that will fill it."""
