"""Resolves a manifest to a policy, decides actions by it, and renders it as AppArmor and audit rules."""
