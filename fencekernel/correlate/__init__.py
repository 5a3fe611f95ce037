"""Ties kernel events to the agent session and the tool call that caused them."""
