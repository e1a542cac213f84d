"""Pictures: decoding to upright sRGB, and sizing as each family needs."""
