"""Recorded sessions on disk: a hash chain, signed as it grows."""
