"""From the bytes of a file to a module, valid or not."""
