"""What a run remembers, and what it does about existing captions."""
