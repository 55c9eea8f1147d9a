"""One module for each suite, with `ROWS`: a dict of `results.Row`.

A row runs once for each of its `sets`, or for each standard set if it names none. It is given the loaded
set where `sets.py` knows the name, and otherwise the name itself.
"""
