"""SGLang's estimate of the output that is still to come."""

from math import inf
from typing import Final

_INITIAL_RATIO: Final = 0.7
_FLOOR_SHARE: Final = 0.14
_DECAY_PASSES: Final = 600


class NewTokenRatio:
    """The share of running requests' remaining output that admission keeps free. It falls until a retraction."""

    def __init__(self, conservativeness: float, most: float = inf) -> None:
        self._initial = self.value = min(_INITIAL_RATIO * conservativeness, most)
        self._floor = self._initial * _FLOOR_SHARE
        self._step = (self._initial - self._floor) / _DECAY_PASSES

    @property
    def is_reset(self) -> bool:
        return self.value == self._initial

    def after_pass(self, retracted: bool) -> None:
        value = (self._initial if retracted else self.value) - self._step
        self.value = value if value > self._floor else self._floor

    def after(self, passes: int) -> float:
        """Subtracted pass by pass, since a product would round differently."""
        value = self.value
        while passes and value > self._floor:
            value -= self._step
            passes -= 1
        return value if value > self._floor else self._floor

    def decay(self, passes: int) -> None:
        self.value = self.after(passes)

    def settle(self) -> None:
        if self._step:
            self.value = self._floor

    def reset(self) -> None:
        self.value = self._initial
