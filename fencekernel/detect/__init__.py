"""Evaluates Sigma rules over attributed events, and weighs what they find."""
