"""The rules for asynchronous copies between memories."""
