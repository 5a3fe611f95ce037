"""What changes the host."""
