"""The audit message for a call that the supervisor carried out."""

from fencekernel.model.event import Actor, Event, Refusal
from fencekernel.telemetry.audit.decode import decode
from fencekernel.telemetry.audit.supervised import encode

ACTOR = Actor(70, 69, 1000, 5, "/srv/a b/x' pid=1", "x y", "widget.run-1-2-abcd")


def logged(message, kind=b"TRUSTED_APP"):
    head = b"\ntype=%s msg=audit(1798000000.000:9): pid=50 uid=1000 auid=0 ses=1 subj=unconfined msg='" % kind
    return decode(head + message + b'\'\x1dUID="sam"')


def test_it_is_read_as_the_callers_own_event():
    sent = Event("", 0, "connect", ACTOR, syscall="connect", result=-13, address="unix:/run/a b", cwd="/srv")
    sent.refusal = Refusal("unix-socket", "it is the host's")
    event = logged(encode(sent))
    assert (event.kind, event.actor, event.address, event.cwd) == ("connect", ACTOR, sent.address, "/srv")
    assert (event.outcome, event.refusal) == ("denied", sent.refusal)
    sent.refusal, sent.result = None, -115
    assert logged(encode(sent)).outcome == "pending"


def test_the_same_text_inside_another_programs_message_is_not():
    message = encode(Event("", 0, "connect", ACTOR, syscall="connect", address="192.0.2.1:1"))
    for event in (logged(b'acct="x" msg=\'' + message), logged(message, b"USER_CMD")):
        assert (event.kind, event.actor.pid) == ("other", 50)
