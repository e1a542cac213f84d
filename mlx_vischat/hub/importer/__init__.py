"""Turn a SmolVLM safetensors checkpoint into a cached F16 GGUF pair."""
