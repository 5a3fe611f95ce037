"""The Sigma engine: loads rules, and compiles their conditions and correlations."""
