"""Read pages into headings, lists, tables and figures, as Markdown, HTML or JSON."""
