"""Makes, stores and searches embeddings."""
