"""Connects `Guard` to agent frameworks. Each module imports its framework, and only `Guard` imports it."""
