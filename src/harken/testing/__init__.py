"""Prove that a module keeps harken's promises."""

from harken.testing.report import Report, check

__all__ = ["Report", "check"]
