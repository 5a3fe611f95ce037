"""Drafts a manifest from what trusted work was seen to do."""
