"""Rules of a spec that span fields, which a JSON Schema cannot state."""
