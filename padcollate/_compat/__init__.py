"""What depends on other libraries' internals, or on earlier releases."""
