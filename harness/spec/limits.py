"""Upper bounds on inputs, far above real use, so that an absurd value is refused instead of exhausting the host."""

MAX_YAML_CHARACTERS = 4_000_000
"""As written, and with every alias written out: a few lines can stand for billions of values."""

MAX_NESTING = 64
"""Lists and objects, one inside another."""

MAX_PROFILE_BYTES = 2**24
"""The arrays of an NPZ profile, unpacked."""

MAX_TOKENS = 10_000_000
"""Tokens in one prompt, or in one output."""

MAX_GENERATED_REQUESTS = 10_000_000
MAX_GENERATED_HASH_IDS = 100_000_000
MAX_BLOCK_SIZE = 65_536
MAX_BLOCKS = 2**40
MAX_WORKERS = 10_000
MAX_RANKS = 1_024
MAX_POOL_RANKS = 100_000

MAX_POOL_BLOCK_TOKENS = 50_000_000
"""A pool's ranks times its block size: each rank keeps a counter for every place in a block."""

MIN_DIVISOR = 1e-9
"""The least speed-up ratio or bandwidth, other than 0, that times are divided by."""

MAX_TIME_MS = 1e15
"""The latest arrival, and the longest duration. Far beyond it, a float cannot tell a pass's start from its end."""

UNLIMITED = 2**63 - 1
"""Stands for Dynamo's `null` in `max_num_seqs` and `max_num_batched_tokens`, which a spec cannot hold."""

MAX_TIMEOUT_S = 1_000_000
"""The system's timers overflow on weeks."""
