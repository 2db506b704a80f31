"""What reports are made of: blocks, a page, charts and statistics."""
