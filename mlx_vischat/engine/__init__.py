"""The engine: requests in, events out. Everything that runs a model goes through it."""
