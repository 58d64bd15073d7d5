"""What a model is, and how to get it: files, metadata, tokenizer and conversion."""
