"""Fitted maps to fewer dimensions, as plain arrays. They need no scikit-learn, so an index can hold and open one."""
