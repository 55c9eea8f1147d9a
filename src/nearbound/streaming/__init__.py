"""Builds an index straight into its file, within a fixed amount of memory.

`intake` copies the rows into the file. `centres` are fitted on a sample. `searching` then passes over the copy twice,
to give each row its list and to lay out its codes (`layout`), while `calibrating` finds some rows' true neighbours.
`writing` puts those together, for `building`, the public call, and for `refitting` an index that has changed.
"""
