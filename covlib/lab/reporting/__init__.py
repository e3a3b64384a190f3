"""Helpers for the experiment chapters, and the build of the HTML report."""
