"""Engine models: schedulers, KV caches and timing. No clock, socket or file."""
