"""All code that imports JAX, patches it or uses its private names."""
