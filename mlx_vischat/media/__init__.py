"""Pictures, clips and documents: decoding to upright sRGB, and sizing as each family needs."""
