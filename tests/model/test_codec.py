"""What the codec writes, it reads back."""

import json
from dataclasses import replace
from typing import get_args

from hypothesis import given
from hypothesis import strategies as st

import fencekernel
from fencekernel.model import codec
from fencekernel.model.event import Actor, Event, Refusal
from fencekernel.model.gap import Gap, GapKind
from fencekernel.model.session import CallKind, CallStatus, ToolCall
from support import cli

LOG = cli.SAMPLES / "theft/audit.log.gz"
words = st.text(min_size=1, max_size=8)
times = st.integers(1, 4_000_000_000).map(float)
word_lists = st.lists(words, max_size=3, unique=True)


def stored(event):
    return json.loads(f"{{{codec.stored_members(event, masked=False)}}}")


def test_every_event_of_a_real_log():
    events = [item for item in fencekernel.read_events(LOG) if isinstance(item, Event)]
    assert {"exec", "open", "connect", "fork", "rename"} <= {event.kind for event in events}
    for members in map(stored, events):
        assert stored(codec.event_from_json(members)) == members


def test_an_events_source_and_refusal():
    event = Event("net:5.000:1", 5, "connect", Actor(7), syscall="proxy", refusal=Refusal("manifest", "no"))
    proxied = codec.event_from_json(stored(event))
    assert (proxied.source, proxied.refusal.message) == ("proxy", "no")
    others = (
        replace(event, syscall="lookup"),
        replace(event, id="bpf:5.000:1"),
        replace(event, id="5.000:1"),
    )
    assert [codec.event_from_json(stored(other)).source for other in others] == ["dns", "ebpf", "audit"]


def test_the_findings_of_a_real_session():
    findings = fencekernel.correlate_session(cli.SAMPLES / "theft/claude.jsonl", LOG).findings
    assert findings
    for finding in findings:
        read = codec.finding_from_json(codec.finding_object(finding, masked=False) | {"records": []})
        assert [event.id for event in read.events] == [event.id for event in finding.events]
        assert read.id == finding.id
        assert replace(read, events=finding.events, act=finding.act, stored_id=None) == finding


@given(
    st.builds(
        Gap, st.sampled_from(get_args(GapKind)), words, st.integers(1), st.none() | times, st.none() | words
    )
)
def test_any_gap(gap):
    assert codec.gap_from_json(json.loads(json.dumps(codec.gap_object(gap, masked=False)))) == gap


@given(
    st.builds(
        ToolCall, words, words, st.sampled_from(get_args(CallKind)), times, st.none() | times,
        st.sampled_from(get_args(CallStatus)), word_lists, word_lists, word_lists, st.none() | words,
        st.booleans(),
    )
)  # fmt: skip
def test_any_call(call):
    assert codec.call_from_json(json.loads(json.dumps(codec.call_object(call)))) == call
