"""The HTTP proxy, which is the only way out of a run's network namespace."""
