"""`Rule`, and the built-in rules."""
