"""The class-split and classification studies."""
