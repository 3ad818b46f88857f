"""Splitters: each assigns a category's images to partitions, and names the gate checks that verify the assignment."""
