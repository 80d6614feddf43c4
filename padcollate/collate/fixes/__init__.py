"""The fixes that errors offer, as code to paste."""
