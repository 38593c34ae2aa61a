"""Finding, checking and reading users' datasets, for training and scoring alike."""
