"""Fast primitives. The only package that asks which backend it is on."""
