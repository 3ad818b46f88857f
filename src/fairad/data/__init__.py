"""Readers of dataset layouts, images, masks and tables, and the splitters that partition a dataset."""
