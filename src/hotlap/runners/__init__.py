"""Where the roles run, in threads and processes, and when weights travel."""
