"""The only way out of a run's network namespace."""
