"""The stage between the readers and a `Dataset`. It inspects all rows, and reports all ambiguous input at once."""
