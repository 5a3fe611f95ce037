"""Reads Linux audit records, from logs and from the kernel, into events."""
