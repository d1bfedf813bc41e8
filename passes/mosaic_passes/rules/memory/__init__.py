"""The rules for buffers and barriers."""
