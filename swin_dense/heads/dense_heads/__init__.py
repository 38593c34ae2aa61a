"""Anchor-based dense heads."""
