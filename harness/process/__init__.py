"""Child processes: groups, calls to a long-lived child, and pools."""
