"""The audio towers, and their front ends: from sound to soft tokens."""
