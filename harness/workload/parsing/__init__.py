"""What the formats share: JSON rows, CSV tables, numbers, dates and units."""
