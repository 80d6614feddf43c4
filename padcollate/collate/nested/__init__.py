"""`Each` and `Maybe`: rules for lists of items, and for values that may be absent."""
