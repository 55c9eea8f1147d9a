"""One HTML page that says what a set of vectors is like, and how far it can shrink.

`page` holds the public class, and `sources` samples its input. Each of `health`, `dimension`, `shrinking`, `prefixes`,
`agreement` and `clusters` measures the samples of a `study.Study`, and returns one `section.Section` of the page.
"""

from nearbound.report.page import Report

__all__ = ["Report"]
