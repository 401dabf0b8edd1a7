"""Child processes: groups, calls to a long-lived child, pools, and virtual environments."""
