"""Targets: each turns a scenario into an event log."""
