"""What loading files and applying change events share: the inputs, the target table and its dead letters."""
