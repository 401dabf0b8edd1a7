"""Conformance cases for pytest."""
