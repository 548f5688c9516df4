"""Everything that is specific to files of earlier releases. The `load_*` functions apply it."""
