"""Writes the manifest of `init --agent`, with the hosts that the project and the user's tools use."""
