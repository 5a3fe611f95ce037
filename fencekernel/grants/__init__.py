"""The commands that list runs, give and revoke grants, and answer requests."""
