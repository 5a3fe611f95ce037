"""`tail`: the correlator and the rules, on events as they happen."""
