"""Changing the number of workers during a run."""
