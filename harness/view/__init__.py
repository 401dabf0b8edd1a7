"""Pictures of event logs: a self-contained page, and a trace for Perfetto."""
