"""The second stage of R-CNN detectors."""
