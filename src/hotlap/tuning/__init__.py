"""`hotlap tune`: a search over settings, and the check of what it found."""
