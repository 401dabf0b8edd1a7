"""Conformance cases, their goldens, and the pytest plugin that runs them."""
