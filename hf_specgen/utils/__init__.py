"""Small helpers that know nothing of speculation: files, the disk cache and the machine."""
