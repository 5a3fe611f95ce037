"""Makes a long log of one boot out of the sample recordings: each copy has its own times, pids and logins."""

import gzip
import re

from support.cli import SAMPLES

_NUMBERS = re.compile(
    rb"audit\((?P<second>\d+)(?P<millis>\.\d+):(?P<serial>\d+)\)"
    rb"|(?P<key> p?pid=| ses=| syscall=(?:56|57|58|435) success=yes exit=)(?P<number>\d{1,7})\b"
)
_SECONDS_APART, _PIDS_APART, _LOGINS_APART = 200, 1000, 20


def _template(name):
    """Return the recording as a format string, and for each number in it, its value and what it counts."""
    data = gzip.decompress((SAMPLES / name / "audit.log.gz").read_bytes()).replace(b"%", b"%%")
    numbers = []

    def take(match):
        if match["key"]:
            numbers.append((int(match["number"]), "ses" if match["key"] == b" ses=" else "pid"))
            return match["key"] + b"%d"
        numbers.extend([(int(match["second"]), "second"), (int(match["serial"]), "serial")])
        return b"audit(%d" + match["millis"] + b":%d)"

    return _NUMBERS.sub(take, data), numbers


def write_stretched(file, events, share):
    """Write about `events` events. The theft recording keeps its own numbers but for the serials, and stands
    `share` (0 to 1) of the way in. Return how many events there are."""
    templates = {name: _template(name) for name in ("harmless", "theft")}

    def span(name, unit):
        values = [value for value, counts in templates[name][1] if counts == unit]
        return min(values), max(values) - min(values) + 1

    copies = max(events // span("harmless", "serial")[1], 2)
    own, serial = round((copies - 1) * share), 1
    for copy in range(copies):
        name = "theft" if copy == own else "harmless"
        (text, numbers), (first, count) = templates[name], span(name, "serial")
        shifts = {"serial": serial - first, "second": 0, "pid": 0, "ses": 0}
        if copy != own:
            shifts["second"] = (
                span("theft", "second")[0] - span(name, "second")[0] + (copy - own) * _SECONDS_APART
            )
            shifts |= {"pid": (copy + 1) * _PIDS_APART, "ses": (copy + 1) * _LOGINS_APART}
        file.write(
            text
            % tuple(value + (shifts[unit] if (value, unit) != (1, "pid") else 0) for value, unit in numbers)
        )
        serial += count
    file.flush()
    return serial - 1
