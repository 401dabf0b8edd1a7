"""Requests: read from traces and specs, and released over time."""
