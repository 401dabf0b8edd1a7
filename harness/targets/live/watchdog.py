"""Deciding that a run has stalled."""

from typing import Final

from harness.targets.live.clock import Clock

PATIENCE_S: Final = 60.0
LOOK_EVERY_MS: Final = 100.0


class Watchdog:
    """Counts the time without progress.

    A user's limit is taken as given. Our own leaves out the modelled length of passes and transfers. Neither counts the
    time for which this process was itself kept from looking, as the workers probably were too.
    """

    def __init__(self, clock: Clock, timeout_s: float | None) -> None:
        self.limit_s = PATIENCE_S if timeout_s is None else timeout_s
        self._excuses_work = timeout_s is None
        self._clock = clock
        self._looked_ms = clock.now()
        self._busy_until_ms = self._quiet_ms = 0.0

    def progress(self, busy_until_ms: float = 0.0) -> None:
        self._quiet_ms, self._looked_ms = 0.0, self._clock.now()
        if self._excuses_work:
            self._busy_until_ms = max(self._busy_until_ms, busy_until_ms)

    def expired(self) -> bool:
        """Ask at least every `LOOK_EVERY_MS`."""
        now = self._clock.now()
        if now > self._busy_until_ms:
            self._quiet_ms += min(now - self._looked_ms, 2 * LOOK_EVERY_MS)
        self._looked_ms = now
        return self._quiet_ms > self.limit_s * 1000
