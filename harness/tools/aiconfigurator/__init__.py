"""Pass times from NVIDIA's AIConfigurator, as a `table`. Nothing else depends on it."""
