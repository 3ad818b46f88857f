"""One reader for each supported dataset layout."""
