"""Checks a skill before anyone trusts it: `inspect` reads it, and `detonate` runs it among decoys."""
