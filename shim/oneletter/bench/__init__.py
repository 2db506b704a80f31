"""Running a task set against a server, and scoring the run by JevBench's rules."""
