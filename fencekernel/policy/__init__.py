"""From a manifest to a policy, its decisions, and its rendering as AppArmor and audit rules."""
