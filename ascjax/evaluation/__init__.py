"""Metrics, comparisons, submissions and reports, all from one table of predictions."""
