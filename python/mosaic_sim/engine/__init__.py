"""Runs a grid on the machine, one decoded instruction after another."""
