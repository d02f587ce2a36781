"""What can be done with a traced program: splitting it, counting it and translating it."""
