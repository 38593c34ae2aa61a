"""Checks of images and labels that apply to every dataset format."""
