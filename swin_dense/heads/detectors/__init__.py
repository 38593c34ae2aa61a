"""Query-based detectors."""
