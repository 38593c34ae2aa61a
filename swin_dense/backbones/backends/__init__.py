"""The implementations of a backbone's forward pass, and the choice among them."""
