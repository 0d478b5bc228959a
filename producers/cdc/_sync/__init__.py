"""Keeping a warehouse's tables equal to a database's."""
