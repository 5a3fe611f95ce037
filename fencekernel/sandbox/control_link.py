"""Connects a run's unprivileged processes with its control process: requests go out, and policies come in."""

import itertools
import json
import threading
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue

from fencekernel.model.json_values import JsonObject
from fencekernel.policy.model import Policy
from fencekernel.policy.storage import policy_from_json
from fencekernel.system.channel import Channel


class ControlLink:
    """The unprivileged end. Any thread may use it."""

    def __init__(self, channel: Channel) -> None:
        self._channel, self._numbers = channel, itertools.count()
        self._waiting: dict[int, SimpleQueue[bool]] = {}

    def start(self, on_policy: Callable[[Policy], None]) -> None:
        threading.Thread(target=self._read, args=(on_policy,), daemon=True).start()

    def tell(self, message: JsonObject) -> None:
        with suppress(OSError):
            self._channel.send(message)

    def ask(self, request: JsonObject, seconds: float) -> bool:
        """Return whether a request is granted in time. If it is, the new policy has been passed on."""
        number, answers = next(self._numbers), SimpleQueue[bool]()
        self._waiting[number] = answers
        try:
            self._channel.send(request | {"type": "ask", "number": number, "seconds": seconds})
            return answers.get(timeout=seconds)
        except (Empty, OSError):
            return False
        finally:
            del self._waiting[number]

    def _read(self, on_policy: Callable[[Policy], None]) -> None:
        with suppress(EOFError):
            while True:
                message, descriptors = self._channel.receive_with(1)
                for descriptor in descriptors:
                    with open(descriptor, "rb") as file:
                        on_policy(policy_from_json(json.load(file)))
                if answers := self._waiting.get(message.get("number", -1)):
                    answers.put(message["is_granted"])
