"""Further methods and examples, each written as a user would write it."""
