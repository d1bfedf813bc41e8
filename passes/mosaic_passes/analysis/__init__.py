"""Read-only questions about a kernel, shared by the rules and the rewrites."""
