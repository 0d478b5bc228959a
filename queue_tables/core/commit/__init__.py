"""Changing a table by publishing its next snapshot."""
