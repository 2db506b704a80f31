"""Models that answer through a server of their own, held to our contract."""
