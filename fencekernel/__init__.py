"""Confine AI agents with AppArmor, and tie each kernel event to the tool call that caused it.

The stable interface is the command line, its JSON, and the names in `__all__`. Submodules are internal.
"""

# As typing's, without its import.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from fencekernel.gate.checker import Verdict
    from fencekernel.gate.guard import Guard, RefusedError

__all__ = ["Guard", "RefusedError", "Verdict", "__version__"]
__version__ = "0.1.0"


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module 'fencekernel' has no attribute {name!r}")
    from fencekernel.gate import guard

    return getattr(guard, name)
