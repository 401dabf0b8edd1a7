"""Handoff frames over loopback TCP: one connection for each handoff, opened by the decode worker."""

import socket
from collections.abc import Callable
from selectors import EVENT_READ
from typing import Final

from harness.handoff import frames
from harness.targets.live.io_loop import IoLoop, Stream
from harness.targets.live.session import Link, Listener

_HOST: Final = "127.0.0.1"
MAX_CONNECTIONS: Final = 4096
"""Handoffs in session at once. A listener's backlog holds as many, so a burst loses no connection attempt."""


class Connection:
    listener: Listener

    def __init__(self, loop: IoLoop, sock: socket.socket, identity: frames.Identity | None) -> None:
        """The side that connects knows the identity, and the side that accepts learns it."""
        self._decoder = frames.Decoder(identity)
        self._stream = Stream(loop, sock, self._on_data, self._on_lost, connecting=identity is not None)
        if identity is not None:
            self._stream.write(frames.PREAMBLE)

    def send(self, message: frames.Message) -> None:
        # Every frame needs the identity, so a peer that has not given one cannot be answered.
        if self._decoder.identity is not None:
            self._stream.write(frames.encode(self._decoder.identity, message))

    def close(self) -> None:
        self._stream.close()

    def _on_data(self, data: bytes) -> None:
        try:
            for frame in self._decoder.feed(data):
                self.listener.receive(frame)
                if not self._stream.open:
                    return
        except frames.FrameError as error:
            self._on_lost(str(error))

    def _on_lost(self, reason: str) -> None:
        self.listener.lost(reason)


def connect(loop: IoLoop, port: int, identity: frames.Identity, listener: Listener) -> Link:
    """Call a prefill worker. A failure to connect reaches the listener as a lost connection."""
    connection = Connection(loop, dial(port), identity)
    connection.listener = listener
    return connection


def listen(loop: IoLoop, greet: Callable[[Link], Listener]) -> socket.socket:
    """Accept connections on a free port, and give each to the listener that `greet` makes for it."""

    def on_accepted(sock: socket.socket) -> None:
        connection = Connection(loop, sock, None)
        connection.listener = greet(connection)

    return accept(loop, on_accepted)


def dial(port: int) -> socket.socket:
    """Begin to connect, without waiting for the result."""
    sock = _undelayed(socket.socket())
    sock.setblocking(False)
    sock.connect_ex((_HOST, port))
    return sock


def accept(loop: IoLoop, on_accepted: Callable[[socket.socket], None]) -> socket.socket:
    """Listen on a free port, and return the listening socket."""
    server = socket.create_server((_HOST, 0), backlog=MAX_CONNECTIONS)
    server.setblocking(False)

    def accept_all(_: int) -> None:
        while True:
            try:
                sock, _address = server.accept()
            except (BlockingIOError, ConnectionAbortedError):
                return
            on_accepted(_undelayed(sock))

    loop.selector.register(server, EVENT_READ, accept_all)
    return server


def _undelayed(sock: socket.socket) -> socket.socket:
    # Nagle's algorithm would hold the second of two small frames for up to 40 ms.
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return sock
