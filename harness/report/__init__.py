"""Summaries and per-request rows."""
