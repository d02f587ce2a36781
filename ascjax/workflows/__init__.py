"""Jobs made of several runs or models."""
