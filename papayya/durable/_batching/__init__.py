"""Sends an item's model requests through providers' batches, and serves their replies."""
