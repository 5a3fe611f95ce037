"""Reads agents' own logs into sessions and tool calls."""
