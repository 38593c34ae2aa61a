"""CPU implementations of linear layers, convolutions and banded attention."""
