"""Checks and records a tool call before it runs. This is advisory: only the kernel enforces the policy."""
