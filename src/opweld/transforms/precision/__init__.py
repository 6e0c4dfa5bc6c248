"""Mixed precision, and how halves are computed."""
