"""`fencekernel tail`: attributes events and runs the detection rules live."""
