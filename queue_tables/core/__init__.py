"""The ordered log that every table is: its metadata, data files, commits, reads, writes, groups and pins."""
