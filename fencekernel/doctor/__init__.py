"""Checks a host without changing it, and gives the command that fixes each problem."""
