"""Records as HTML: one page that holds its data, its style and its script."""
