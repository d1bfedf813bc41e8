"""The kernels that the suites share."""
