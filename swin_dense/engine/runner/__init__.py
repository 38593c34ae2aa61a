"""The runners, their loops, and resuming."""
