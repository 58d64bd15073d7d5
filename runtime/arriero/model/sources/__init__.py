"""Where a model's files come from: a folder, the Hugging Face Hub or a URL."""
