"""The two checkpoint formats, GGUF and safetensors."""
