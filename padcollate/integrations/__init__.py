"""Batches in the form that other libraries take. None of those libraries is imported."""
