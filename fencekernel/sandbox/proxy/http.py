"""What the proxy's two ways of forwarding HTTP have in common."""

import socket

import h11

MAX_HEAD_BYTES = 1 << 17
RECV_BYTES = 1 << 18
HOP_BY_HOP = (b"connection", b"keep-alive", b"proxy-connection", b"proxy-authorization", b"expect")


def next_event(http: h11.Connection, link: socket.socket) -> object:
    while (event := http.next_event()) is h11.NEED_DATA:
        http.receive_data(link.recv(RECV_BYTES))
    return event
