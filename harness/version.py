"""The version of this package, and so of the `offline` and `live` targets."""

__version__ = "0.1.0"
