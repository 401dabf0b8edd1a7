"""What docs/compatibility.md promises. The files in `v1/` are never edited or regenerated: users have their like."""
