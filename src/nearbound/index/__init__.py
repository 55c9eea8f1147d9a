"""What users call: checked input, ids and results, above the methods."""
