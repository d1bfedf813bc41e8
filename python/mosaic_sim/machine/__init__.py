"""The state of a GPU that runs a kernel, and the events that it emits."""
