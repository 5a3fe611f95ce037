"""The fields of an event that rules can test."""
