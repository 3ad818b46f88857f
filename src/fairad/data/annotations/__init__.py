"""Readers of annotation files, and their rasterization to masks."""
