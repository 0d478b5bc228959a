"""Reading rows by offset or by snapshot, and finding offsets."""
