"""The networks, as Flax modules over `Views`."""
