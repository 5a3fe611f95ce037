"""`fencekernel detonate`: runs a skill among decoy secrets, and gives a verdict."""
