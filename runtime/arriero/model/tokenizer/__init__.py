"""Between text and token ids: tokenizers, their GGUF form, and chat templates."""
