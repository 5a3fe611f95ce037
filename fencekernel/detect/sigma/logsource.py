"""Works out which events a Sigma rule is for, and compiles its detection for them."""

from typing import Any, NamedTuple

from fencekernel.detect.fields.auditd import AUDITD_FIELDS
from fencekernel.detect.fields.table import CATEGORIES, FIELDS
from fencekernel.detect.sigma.condition import KEYWORD_FIELD, compile_detection
from fencekernel.detect.sigma.values import NEVER, Predicate, UnsupportedError, all_of

_OUR_NAMES = {name: name for name in FIELDS if name[0] != "_"}
# Rules for Linux in general would match much in an agent's wrapper, so they see only the command in it.
_LINUX_NAMES = _OUR_NAMES | {
    name: f"_Inner{name}" for name in ("CommandLine", "ParentCommandLine", "Keywords")
}
_AUDITD_NAMES = {name.removeprefix("_auditd."): name for name in AUDITD_FIELDS}
_AUDITD_NAMES[KEYWORD_FIELD] = "_InnerKeywords"
# An agent's own connection may be a fetch tool's, so those stay.
_NOT_ROUTINE = Predicate(lambda fields: not fields["Runtime"] or fields["Kind"] == "connect")


class CompiledDetection(NamedTuple):
    """A rule's test, the categories of events that it runs on, and what its log source implies."""

    predicate: Predicate
    categories: frozenset[str]
    factors: tuple[str, ...] = ()
    about: str = ""


def compile_rule(logsource: Any, detection: Any) -> CompiledDetection:
    if not isinstance(logsource, dict):
        raise UnsupportedError("it needs a `logsource`")
    product, category, service = map(logsource.get, ("product", "category", "service"))
    if product not in (None, "linux", "fencekernel"):
        raise UnsupportedError(f"it is for {product}, not for linux")
    is_auditd = service == "auditd" and category is None
    if str(category) not in CATEGORIES and (category or service) and not is_auditd:
        known = f"the categories are {', '.join(CATEGORIES)}, and the service is auditd"
        raise UnsupportedError(f"it reads {category or service}; {known}")
    tested: set[str] = set()
    names = _AUDITD_NAMES if is_auditd else _LINUX_NAMES if product == "linux" else _OUR_NAMES
    predicate = compile_detection(detection, names, tested)
    if predicate is NEVER:
        raise UnsupportedError("it needs a type of record, or a syscall, that is not read")
    if product != "fencekernel" and "Runtime" not in tested:
        predicate = all_of([predicate, _NOT_ROUTINE])
    if is_auditd and "name" in tested:
        return CompiledDetection(predicate, frozenset(("any", "file")), ("only-read",))
    if is_auditd:
        return CompiledDetection(predicate, frozenset(("any",)), about="program")
    if not category and tested == {KEYWORD_FIELD}:
        # The shell and the program that it starts both have the words.
        return CompiledDetection(predicate, frozenset(("process_creation",)), about="call")
    categories = {str(category or "any")}
    if "any" in categories and not tested.isdisjoint(("ToolName", "ToolInput", "ToolStatus")):
        categories.add("tool_call")
    return CompiledDetection(predicate, frozenset(categories))
