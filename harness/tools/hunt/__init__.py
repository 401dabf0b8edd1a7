"""Finding a spec on which two targets differ, and making it small."""
