"""Follows where a secret can have gone: through processes, files and the model, and out by a connection."""
