"""Training and testing: the runner, its loops and its hooks."""
