"""Drawing labels, predictions, text and plots."""
