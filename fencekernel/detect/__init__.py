"""Evaluates Sigma rules over attributed events, and sets each finding's severity."""
