"""Applying changes to a primary-key table."""
