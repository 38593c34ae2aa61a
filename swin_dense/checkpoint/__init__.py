"""Checkpoint metadata, and restoring a model's config from it."""
