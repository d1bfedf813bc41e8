"""All that differs between JAX's releases, and what happens on one that is not supported.

Each difference is found by the older release's own name, or by its number. So an unknown release
is treated as the newest, and an error names what that one has.
"""
