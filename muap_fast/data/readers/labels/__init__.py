"""Converts label cells to class names."""
