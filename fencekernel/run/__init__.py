"""Runs a command confined, watches it to its end, and says what it did."""
