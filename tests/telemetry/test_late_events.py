"""A live log whose events arrive out of order: the kernel numbers an event before it queues it."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fencekernel.model.gap import Gap
from fencekernel.telemetry.audit.stream import MAX_WAIT_SECONDS, AuditStream
from support.auditlog import Log


def gaps_from(*arrivals, clock_steps=None):
    """Feed each (time, serial, ...) in turn, and return the time, kind and count of each gap.

    `clock_steps` maps a serial to the seconds by which the log's clock moves just before it.
    """
    log, stream, texts, gaps = Log(), AuditStream("live.log"), {}, []
    process = log.process()
    for serial in range(max(serial for _, *serials in arrivals for serial in serials) + 1):
        log.wait((clock_steps or {}).get(serial, 0))
        process.read(f"/etc/{serial}")
        texts[serial], log.lines = log.text, []
    events = 0
    for index, (now, *serials) in enumerate(arrivals, 1):
        stream.feed("".join(texts[serial] for serial in serials).encode(), now)
        items = [item for _, item in stream.take(now, final=index == len(arrivals))]
        gaps += [(now, item.kind, item.count) for item in items if isinstance(item, Gap)]
        events += sum(not isinstance(item, Gap) for item in items)
    assert events == sum(len(serials) for _, *serials in arrivals)
    return gaps


def test_a_missing_serial_gets_its_own_wait_when_an_earlier_one_was_also_late():
    assert gaps_from((10, 0, 2, 3), (12, 1, 4, 6, 7), (12.1, 5, 8), (20, 9)) == []


def test_a_serial_that_never_comes_is_lost_after_its_own_wait():
    arrivals = (10, 0, 2, 3), (11, 6, 7), (12, 8), (13, 9), (20, 10)
    assert gaps_from(*arrivals) == [(12, "lost", 1), (13, "lost", 2)]


def test_a_serial_that_is_still_missing_at_the_end_is_lost():
    assert gaps_from((10, 0, 2), (10.1, 3)) == [(10.1, "lost", 1)]


@pytest.mark.parametrize("behind", [3, 40])
def test_an_event_that_comes_after_its_wait_is_read_and_causes_no_further_gap(behind):
    arrivals = (10, 0, *range(2, behind)), (12, behind, behind + 1), (13, 1, behind + 2), (20, behind + 3)
    assert gaps_from(*arrivals) == [(12, "lost", 1)]


@pytest.mark.parametrize(("step", "kind"), [(3600, "reboot"), (-3600, "overlap")])
def test_a_serial_that_was_reported_lost_hides_no_reboot_or_overlap(step, kind):
    arrivals = (10, 0, 90), (12, 91), (13, 15, 16, 40), (20, 41)
    gaps = gaps_from(*arrivals, clock_steps={15: step, 90: -step})
    assert gaps == [(12, "lost", 89), (13, kind, 1), (20, "lost", 23)]


@given(st.lists(st.floats(0, MAX_WAIT_SECONDS - 0.01), min_size=40, max_size=40))
def test_no_delay_within_the_wait_is_a_gap(delays):
    arrivals = sorted((10 + serial / 10 + delay, serial) for serial, delay in enumerate(delays, 1))
    assert gaps_from((9, 0), *arrivals) == []
