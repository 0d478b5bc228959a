"""What every source and format shares: changes, the schemas of their rows, and errors."""
