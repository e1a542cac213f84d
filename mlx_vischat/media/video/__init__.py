"""Clips: frames with their times."""
