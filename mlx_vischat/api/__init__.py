"""The Python API over the engine: pairs, models, chats, sessions and replies."""
