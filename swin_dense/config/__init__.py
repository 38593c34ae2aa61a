"""Loading a config, and adapting it to the flags and the dataset."""
