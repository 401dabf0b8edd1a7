"""Commands that are built on replays: hunt, sweep, calibrate and artifacts."""
