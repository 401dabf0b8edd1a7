"""Reading YAML and JSON documents, with the line of each field."""
