"""Renders events and findings for people and for programs."""
