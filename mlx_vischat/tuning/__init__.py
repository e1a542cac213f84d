"""Train a LoRA adapter on a GGUF decoder as it is stored."""
