"""Models, chats, sessions and replies: the Python API over the engine."""
