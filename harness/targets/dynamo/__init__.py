"""NVIDIA Dynamo as a target: its offline and online replays, and its real processes."""
