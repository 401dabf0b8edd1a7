"""The prefill-to-decode handoff as a state machine."""
