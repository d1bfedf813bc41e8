"""The rules for `async_store_smem`."""
