"""Looks a skill over, and sets it off among decoys, before anyone trusts it."""
