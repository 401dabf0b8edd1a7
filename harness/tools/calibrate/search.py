"""Least squares on a rough surface.

A small change of a term can move a request into another pass, so errors jump, and slopes taken at a point mislead.
Each round fits a plane through trials that are about as far apart as the error that remains, and goes to its best.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
from scipy.optimize import lsq_linear

if TYPE_CHECKING:
    from harness.engine.timing import Floats

_ROUNDS = 12
_PATIENCE = 4
"""Rounds in a row that may fail to improve on the best by a hundredth."""
_WIDEST = 0.2
_EXACT = 1e-6
_OUTLIER = 0.01
"""Errors beyond this count less and less: a request that one side preempts by chance must not steer the fit."""
_SPREADS = (1.0, 2.0, 0.5)
"""Taken in turn, so that a round that fails is not repeated."""


def search(
    errors: Callable[[Floats], Floats], start: Floats, pull: Floats, guess: Floats, effort: int
) -> tuple[Floats, Floats]:
    """Find the best non-negative point, and the slopes of the errors around it.

    `pull` draws each part towards the start, in proportion to the error that remains: an exact fit does not feel it.
    The search begins at the `guess` if that is better. `effort` multiplies its rounds and its patience.
    """

    def cost(point: Floats) -> float:
        loss = np.mean(np.log1p((errors(point) / _OUTLIER) ** 2))
        return float(loss * (1 + np.sum((pull * (point - start)) ** 2)))

    best = centre = min(start, guess, key=cost)
    steps, idle = _WIDEST * np.eye(len(start)), 0
    for number in range(_ROUNDS * effort):
        trials = np.maximum(np.vstack((centre, centre + steps, centre - steps)), 0)
        level, slopes = _plane(errors, trials, centre)
        goal = _lowest(level, slopes, centre, start, pull)
        centre = min(goal, (centre + goal) / 2, key=cost)
        winner = min(best, centre, *trials, key=cost)
        idle = 0 if cost(winner) < 0.99 * cost(best) else idle + 1
        best = winner
        if idle >= _PATIENCE * effort or np.abs(errors(best)).max() < _EXACT:
            break
        if cost(centre) > 2 * cost(best):
            centre = best
        steps = _steps(slopes, float(np.linalg.norm(errors(centre))) * _SPREADS[number % len(_SPREADS)])
    wide = _steps(slopes, max(float(np.linalg.norm(errors(best))), _OUTLIER) * 2)
    return best, _plane(errors, np.maximum(np.vstack((best, best + wide, best - wide)), 0), best)[1]


def _plane(errors: Callable[[Floats], Floats], trials: Floats, centre: Floats) -> tuple[Floats, Floats]:
    design = np.column_stack((np.ones(len(trials)), trials - centre))
    plane = np.linalg.lstsq(design, np.array([errors(trial) for trial in trials]), rcond=None)[0]
    return plane[0], plane[1:].T


def _lowest(level: Floats, slopes: Floats, centre: Floats, start: Floats, pull: Floats) -> Floats:
    """Outliers are weighted down in a few passes. A slight damping keeps still what the errors do not depend on."""
    move, damping = np.zeros(len(centre)), 1e-3 * np.eye(len(centre))
    for _ in range(5):
        left = level + slopes @ move
        weights = (1 + (left / max(_OUTLIER, float(np.median(np.abs(left))))) ** 2) ** -0.5
        force = pull * np.linalg.norm(left * weights)
        rows = np.vstack((slopes * weights[:, None], np.diag(force), damping))
        wanted = np.concatenate((-level * weights, force * (start - centre), np.zeros(len(centre))))
        move = lsq_linear(rows, wanted, (-centre, np.maximum(centre, 1.0)), method="bvls").x
    lowest: Floats = np.maximum(centre + move, 0)
    return lowest


def _steps(slopes: Floats, change: float) -> Floats:
    """Make one step along each principal direction, long enough to change the errors by the given amount."""
    gains, directions = np.linalg.eigh(slopes.T @ slopes)
    steps: Floats = (directions * np.minimum(change / np.sqrt(np.maximum(gains, 1e-18)), _WIDEST)).T
    return steps
