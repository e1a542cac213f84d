"""Chat templates, run in a sandbox."""
