"""One reader for each file format. Each yields `batch.CellBatch` objects."""
