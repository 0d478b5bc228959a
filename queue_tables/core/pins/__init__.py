"""Keeping one snapshot from expiry, with a tag or a lease, and what that costs in space."""
