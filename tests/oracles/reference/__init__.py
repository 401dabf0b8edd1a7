"""A slow and literal model of the replay: real tokens, a block at a time, a pass at a time.

It shares no code with the product's engines, and takes a spec as a plain dictionary.
"""

from tests.oracles.reference.cluster import replay
from tests.oracles.reference.model import DeadEnd, Endless

__all__ = ["DeadEnd", "Endless", "replay"]
