"""Conformance harness for LLM serving."""
