"""Finding models: names, downloads, pairing and importing."""
