"""Fitting a roofline to a recorded run, and judging it on the half that the fit did not see."""
