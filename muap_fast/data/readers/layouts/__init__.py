"""Determines which files or in-memory tables hold which split."""
