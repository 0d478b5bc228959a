"""Delimited text: its header, its rows and their cells."""
