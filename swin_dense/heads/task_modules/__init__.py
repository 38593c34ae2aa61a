"""Assigners and samplers."""
