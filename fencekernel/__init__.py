"""Confine AI agents with AppArmor, and tie each kernel event to the tool call that caused it.

The stable interface is the command line and its JSON. Submodules are internal.
"""

__all__ = ["__version__"]
__version__ = "0.1.0"
