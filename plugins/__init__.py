"""The filesystem plugins that come with fsio. Each is imported on first use of its scheme."""
