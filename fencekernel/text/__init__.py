"""Makes other people's text safe to show, and finds text that is hidden."""
