"""What is wrong with a deployment, and the fix. docs/deploy.md lists the checks."""
