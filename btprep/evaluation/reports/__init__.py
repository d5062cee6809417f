"""HTML reports. Each is one self-contained file, with no script and nothing to fetch."""

from btprep.evaluation.reports.page import Page

__all__ = ["Page"]
