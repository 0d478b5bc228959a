"""Consumer IDs: their offsets, their members, and the snapshots that they keep from expiry."""
