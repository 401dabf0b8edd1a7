"""Comparing two logs, at the exact, causal and timing levels."""
