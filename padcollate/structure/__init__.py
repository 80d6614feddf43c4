"""What samples are made of: kinds of value, containers, and the paths through them."""
