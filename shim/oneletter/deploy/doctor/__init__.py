"""What is wrong with a deployment, and the fix. docs/doctor.md lists the checks."""
