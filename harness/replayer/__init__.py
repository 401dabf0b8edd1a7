"""The simulator: engines, coordinators, placement and scaling on a virtual clock."""
