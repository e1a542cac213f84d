"""Turn a SmolVLM or granite-docling safetensors checkpoint into a cached F16 GGUF pair."""
