"""Data sets and their labels: layouts, manifests, splits and audits."""
