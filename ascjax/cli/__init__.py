"""Flags, printing and dispatch. Nothing here imports JAX until a command needs it."""
