"""The situations that a seed can choose, each with its own actors and last checks."""
