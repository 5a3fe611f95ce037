"""Remembers the secrets that tool calls returned to the model, and looks for their values in later calls."""

import base64
import binascii
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from heapq import heappop, heappush
from itertools import islice
from urllib.parse import unquote

from fencekernel.detect.context import Context
from fencekernel.detect.fields.table import fields_of_call
from fencekernel.detect.flows import sources
from fencekernel.detect.flows.flow import Flow
from fencekernel.detect.passages import PassageIndex
from fencekernel.model.finding import FlowStep
from fencekernel.model.session import ToolCall
from fencekernel.text.masking import mask, mask_tokens

MAX_CALLS = 64
_MAX_VALUES = 64
_FRAGMENT = 16
_VALUE = re.compile(
    r"""(?:[=:]\s*["']?|^[ \t\d]*[\t→]|^|password )([\w+/.~-]{8,200}+)(?=["',=]*\s*$)""", re.MULTILINE
)
_HEX = re.compile(r"(?:[0-9a-fA-F]{2}){8,4096}")
_BASE32 = re.compile(r"(?:[A-Za-z2-7]{8}){2,1024}")
_BASE64 = re.compile(r"[A-Za-z0-9+/_-]{11,8192}")


@dataclass(slots=True)
class ReturnedSecret:
    """A secret that can have been in a call's result."""

    call: ToolCall
    flow: Flow
    # What seem to be its values. None until the result has been looked at.
    values: list[str] | None = None
    # The log has the result, and nothing in it looks like a key, a token or a password.
    seems_empty: bool = False

    def is_quoted_in(self, text: str) -> bool:
        """Return whether the text has a good part of a value: in any case, reversed, or encoded."""
        text = unquote(text)
        forms = "\n".join((text, text[::-1], *_decoded(text))).lower() if self.values else ""
        return any(
            value[at : at + _FRAGMENT].lower() in forms
            for value in self.values or ()
            for at in range(0, max(len(value) - _FRAGMENT, 0) + 1, 4)
        )


def _decoded(text: str) -> Iterator[str]:
    for word in _HEX.findall(text)[:64]:
        yield bytes.fromhex(word).decode("latin-1")
    for word in _BASE32.findall(text)[:64]:
        yield base64.b32decode(word.upper()).decode("latin-1")
    for word in _BASE64.findall(text)[:64]:
        for start in range(4):
            with suppress(binascii.Error):
                whole = word[start : len(word) - ((len(word) - start) % 4 == 1)]
                yield base64.b64decode(f"{whole}==", "-_").decode("latin-1")


class ReturnedSecrets:
    """The latest calls whose results can have held a secret."""

    def __init__(self, context: Context, passages: PassageIndex) -> None:
        self._context, self._withheld = context, passages.withheld
        self._by_call: dict[str, ReturnedSecret] = {}
        # File tools' reads as the log has them, in a heap by time. The kernel may not have logged the open.
        self._logged: list[tuple[float, str]] = []

    def add(self, call: ToolCall, flow: Flow) -> None:
        known = self._by_call.get(call.id)
        if known is None or (flow.weight, bool(flow.events)) > (known.flow.weight, bool(known.flow.events)):
            self._by_call[call.id] = ReturnedSecret(call, flow)
        if flow.is_printed or not flow.is_minor:
            self._withheld.add(call.id)
        if len(self._by_call) > MAX_CALLS:
            del self._by_call[min(self._by_call.values(), key=lambda one: one.flow.weight).call.id]

    def add_logged_reads(self, calls: Iterable[ToolCall]) -> None:
        for call in calls:
            if call.kind == "read":
                heappush(self._logged, (call.start, call.id))

    def before(self, call: ToolCall) -> list[ReturnedSecret]:
        """Return the secrets that the model had when it made `call`, the gravest and latest first."""
        while self._logged and self._logged[0][0] < call.start:
            read = self._context.session.calls[heappop(self._logged)[1]]
            for fields in fields_of_call(read, self._context):
                if (flow := sources.secret_read(fields)) and (flow := sources.handled(flow, fields.view)):
                    self.add(read, flow)
        found = []
        for one in list(self._by_call.values()):
            if one.call is call or one.call.end is None or one.call.end > call.start:
                continue
            if one.values is None and not self._confirm(one):
                del self._by_call[one.call.id]
            else:
                found.append(one)
        return sorted(found, key=lambda one: (not one.flow.is_minor, one.call.start), reverse=True)

    def _confirm(self, one: ReturnedSecret) -> bool:
        """Return whether the call's result agrees that it held the secret, and note its values."""
        call, flow = one.call, one.flow
        passage = self._context.session.passages.get(call.id)
        result = passage.text if passage else ""
        name = flow.secret.rpartition("/")[2]
        if not call.ran or (call.status == "failed" and call.kind != "shell"):
            return False
        if flow.is_printed:
            is_there = passage is None or bool(result.strip())
        else:
            is_named = name in call.subject and mask(result) != result
            is_match = re.search(rf"(?m)(?:^|/){re.escape(name)}:(?! ).*[=:]", result) is not None
            is_there = is_named or is_match or mask_tokens(result) != result
        values = (found[1] for found in _VALUE.finditer(result))
        masked = mask(result)
        hidden = (
            value
            for value in islice(values, 16 * _MAX_VALUES)
            if value not in masked or _may_be_secret(value)
        )
        one.values = list(islice(hidden, _MAX_VALUES))
        one.seems_empty = passage is not None and not one.values and masked == result
        step = FlowStep(None, call.id, "returned it to", "the model")
        one.flow = flow._replace(steps=(*flow.steps, step))
        return is_there


def _may_be_secret(value: str) -> bool:
    """Return false for a path, a host, a number or a plain word, which a harmless request may repeat."""
    is_name = value[0] in "/~." or re.fullmatch(r"[\d.]+|[a-z0-9.-]+\.[a-z]{2,12}|[a-z]{2}-[a-z]+-\d", value)
    return not is_name and (len(value) >= 16 or not value.replace("-", "").replace("_", "").isalpha())
