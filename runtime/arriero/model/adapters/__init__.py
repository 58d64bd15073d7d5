"""LoRA adapters, in PEFT's layout or GGUF."""
