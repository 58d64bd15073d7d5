"""What config.json says of a model: its dimensions, tensors and RoPE."""
