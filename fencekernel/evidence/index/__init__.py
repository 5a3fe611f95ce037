"""A SQLite index of a folder of recordings. They are the evidence, and it is made from them alone."""
