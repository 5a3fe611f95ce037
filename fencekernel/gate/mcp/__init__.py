"""A proxy between an MCP client and a server, on standard input and output."""
