"""Runs the YAML test cases of `fencekernel test` against manifests and sessions."""
