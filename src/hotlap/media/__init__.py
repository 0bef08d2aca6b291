"""Windows, videos and charts."""
