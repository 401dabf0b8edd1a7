"""Trace formats: a module for each, and a row in `registry.py`."""
