"""Optimizer construction and parameter groups."""
