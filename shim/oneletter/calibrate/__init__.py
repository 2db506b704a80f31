"""From labelled rows to a profile: a correction, the cheapest policy, and a certificate of its error."""
