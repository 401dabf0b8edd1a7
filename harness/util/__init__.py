"""Text, files and formatting: nothing here knows of serving."""
