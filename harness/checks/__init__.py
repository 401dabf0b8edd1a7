"""Judges of event logs. They import no engine code, so they cannot share its bugs."""
