"""Reads and writes users' tables and arrays.

A reader (`arrays`, `tables`, `delimited`) turns a file into a `Matrix` or a `Table` (`source`). `columns` says what
each column of a table is for, `template` matches them to an earlier file's, and `vectors` puts the chosen ones together
with their `ids` and `metadata`. Bad input raises a ValueError that names the file and the place in it.
"""
