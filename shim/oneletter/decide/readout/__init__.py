"""From a request to reads of option letters."""
