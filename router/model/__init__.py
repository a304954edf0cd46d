"""A model's files: where they are, its shape and its tokenizer."""
