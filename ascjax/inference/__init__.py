"""Saved models: loading, predicting, ensembles and export."""
