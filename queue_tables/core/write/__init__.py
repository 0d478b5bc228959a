"""From rows to data files, and from those to a commit."""
