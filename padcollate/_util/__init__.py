"""Small tools that know nothing of batches."""
