"""Breadth-first search of every state of the model, so that a violation comes with a shortest story."""

from collections import deque
from functools import cache
from graphlib import CycleError, TopologicalSorter

from tests.unit.handoff.model import Model, Violation, World, require


def explore(order):
    """Every reachable world, with those that follow it. Raises Violation."""
    model, came_from, graph = Model(order), {World(): None}, {}
    frontier = deque(came_from)
    while frontier:
        world = frontier.popleft()
        try:
            moves = [move for move in model.moves(world) if move[2] != world]
            # Deadlines and faults do not count as a way out, or a coordinator that hangs would pass.
            require(world.settled or any(sure for _, sure, _ in moves), "no state is stuck")
        except Violation as violation:
            raise Violation(f"broken: {violation}; one step after {_story(world, came_from)}") from None
        graph[world] = [following for _, _, following in moves]
        for label, _, following in moves:
            if following not in came_from:
                came_from[following] = world, label
                frontier.append(following)
    require_no_cycle(graph)
    return graph


def require_no_cycle(graph):
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        raise Violation(f"broken: no state comes back; {error.args[1]}") from None


def _story(world, came_from):
    labels = []
    while came_from[world]:
        world, label = came_from[world]
        labels.append(f"answer {label[0]} is {label[1]}" if isinstance(label, tuple) else str(label))
    return labels[::-1]


explored = cache(explore)
"""For the coordinator as it is, which several tests ask about."""
