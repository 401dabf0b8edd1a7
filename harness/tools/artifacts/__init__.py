"""Worker artifacts: what one engine saw and emitted, with real tokens and Dynamo's block hashes."""
