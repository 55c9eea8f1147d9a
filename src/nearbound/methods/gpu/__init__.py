"""Exact search on a CUDA GPU, in PyTorch and Triton.

`codes` rounds vectors to float16 and bounds what that loses, `sift` rules rows out on tensor cores,
`measure` computes the survivors in float64, and `scan` runs the three over ever longer spans of rows.
"""
