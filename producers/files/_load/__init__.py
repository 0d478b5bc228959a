"""Storing inputs in a table, each row once."""
