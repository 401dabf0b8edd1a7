"""Server-sent events, as the HTML standard's "Interpreting an event stream" reads them.

There are two leniencies: llama.cpp's `error:` field is an event named `error`, and the last event needs no blank line.
"""

from codecs import BOM_UTF8
from collections.abc import Iterator


class EventParser:
    def __init__(self) -> None:
        self.pending_bytes = 0
        """About how much has come since the last event."""
        self._name, self._data, self._rest = b"", list[bytes](), b""
        self._at_start, self._after_cr = True, False

    def feed(self, received: bytes) -> Iterator[tuple[bytes, bytes]]:
        """Yield the name and data of each event that these bytes complete. No bytes mean the end of the stream."""
        self.pending_bytes += len(received)
        received = received or b"\n\n"
        # A CR ends its line at once: to wait for a possible LF would date each token at the next.
        fresh = received.removeprefix(b"\n") if self._after_cr else received
        self._after_cr = received.endswith(b"\r")
        *lines, self._rest = (self._rest + fresh.replace(b"\r\n", b"\n").replace(b"\r", b"\n")).split(b"\n")
        if lines and self._at_start:
            lines[0], self._at_start = lines[0].removeprefix(BOM_UTF8), False
        for line in lines:
            field, _, value = line.partition(b":")
            value = value.removeprefix(b" ")
            if field == b"event":
                self._name = value
            elif field in (b"data", b"error"):
                self._name = field if field == b"error" else self._name
                self._data.append(value)
            elif not line:
                name, data = self._name or b"message", b"\n".join(self._data)
                self._name, self._data, self.pending_bytes = b"", [], 0
                if data.strip() or name == b"error":
                    yield name, data
