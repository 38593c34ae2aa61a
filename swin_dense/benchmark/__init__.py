"""Measuring configs side by side: size, cost, speed, memory and accuracy."""
