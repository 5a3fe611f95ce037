"""Carries out, for a confined command, the system calls that AppArmor cannot judge finely enough."""
