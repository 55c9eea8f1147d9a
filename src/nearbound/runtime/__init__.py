"""The JIT policy, vector instructions, threads and progress reports."""
