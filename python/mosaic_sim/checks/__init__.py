"""The listeners that find races, stray accesses and uses of uninitialized memory."""
