"""Prediction results, and the writers that save them."""
