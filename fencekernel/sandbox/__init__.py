"""Confines commands and installs profiles: the code that changes the host, as root."""
