"""The path from events to findings, which every command shares."""
