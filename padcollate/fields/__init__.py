"""One field's values across a batch: what they are, whether they agree, and what to say if not."""
