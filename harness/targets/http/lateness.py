"""When this process was late for a send or a timer."""

from heapq import nlargest

from harness.events.log import Header

_KEPT = 32


class Lateness:
    def __init__(self) -> None:
        self._spells: list[tuple[float, float]] = []
        """How late, and when it was due. The newest is last."""

    def note(self, due_ms: float, now_ms: float) -> None:
        if now_ms <= due_ms:
            return
        if self._spells and due_ms == self._spells[-1][1]:
            self._spells.pop()  # A burst of sends is one spell.
        if len(self._spells) > 4 * _KEPT:
            self._spells = nlargest(_KEPT, self._spells)
        self._spells.append((now_ms - due_ms, due_ms))

    def header(self) -> Header:
        longest = nlargest(_KEPT, self._spells)
        return {
            "lateness_ms": longest[0][0] if longest else 0.0,
            "late_spells": [{"t_ms": due_ms, "late_ms": late_ms} for late_ms, due_ms in longest],
        }
