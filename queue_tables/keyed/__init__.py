"""Primary-key tables: sorted runs, merge engines, changelogs and lookups, on the same core."""
