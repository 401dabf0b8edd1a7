"""The event log: vocabulary, files and normalization."""
