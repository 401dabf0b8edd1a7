"""Workers, pools and placement."""
