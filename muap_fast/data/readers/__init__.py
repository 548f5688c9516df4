"""Reads tables, directories and benchmarks into rows. `reading.read_dataset` is the entry point."""
