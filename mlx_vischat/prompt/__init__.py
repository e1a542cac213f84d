"""From messages to the rows, positions and spans that a decoder reads."""
