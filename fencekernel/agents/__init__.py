"""What is known about each AI agent: its logs, its hook, its tools and its routine activity."""
