"""Reading GGUF files, and loading their tensors."""
