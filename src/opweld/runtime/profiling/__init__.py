"""Times a step kernel by kernel, and shows the result as a table or a page."""
