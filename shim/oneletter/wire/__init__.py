"""What crosses the wire: requests, replies and errors."""
