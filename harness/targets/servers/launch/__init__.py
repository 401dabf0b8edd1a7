"""Scripts for an engine's interpreter, which may not have this package. They change no file of the engine."""
