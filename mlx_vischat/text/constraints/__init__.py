"""What a reply may be: JSON schemas, tools and their grammars."""
