"""Changing the number of workers during a run. `docs/scaling.md` has the contract."""
