"""Augmentations: pure functions of a key and some data, run on the device."""
