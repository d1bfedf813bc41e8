"""Marks on ops, for what Pallas knows and the IR does not say."""
