"""Programs that the tests start on several processes."""
