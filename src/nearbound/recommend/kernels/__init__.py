"""The compiled parts of training and ranking. They know row numbers and arrays, nothing else."""
