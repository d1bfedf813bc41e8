"""From a compiled kernel's host code to a launch in the simulator."""
