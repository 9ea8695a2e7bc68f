"""Result schemas, and their rendering as HTML, JSON, CSV, Markdown and terminal tables."""
