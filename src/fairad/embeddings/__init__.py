"""Pretrained and handcrafted image embeddings, and their on-disk caches."""
