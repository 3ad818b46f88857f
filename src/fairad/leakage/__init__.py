"""Detection of duplicate images, and the groups that a split must keep in one partition."""
