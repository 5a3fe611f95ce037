"""`fencekernel test`: YAML test cases for manifests and sessions."""
