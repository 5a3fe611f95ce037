"""Answers questions about a whole host: `scan`, `search`, `digest` and `dashboard`."""
