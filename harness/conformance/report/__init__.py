"""The report of a conformance run: its data, its page, and the table of several systems."""
