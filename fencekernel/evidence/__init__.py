"""Stores sessions as signed hash chains, and reads, verifies and compares these recordings."""
