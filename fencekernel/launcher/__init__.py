"""The service that starts runs for users who have no sudo, and its client."""
