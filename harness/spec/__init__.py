"""Replay specs: models, loading and schemas."""
