"""Fitting the `linear` timing model to a recorded run, and judging it on the half that the fit did not see."""
