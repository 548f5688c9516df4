"""Feature columns: the numbers and categories of a table, which together are the modality `features`."""
