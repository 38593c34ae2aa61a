"""Helpers that depend on no model, dataset or config."""
