"""Turns what the kernel logged into events and gaps."""
