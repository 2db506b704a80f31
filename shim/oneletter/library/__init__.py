"""oneletter from Python. It runs the same jobs as the commands do."""
