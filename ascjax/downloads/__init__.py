"""Fetching public data sets and pre-trained weights."""
