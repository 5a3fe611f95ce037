"""Checks of a host, each problem with the command that mends it. They change nothing."""
