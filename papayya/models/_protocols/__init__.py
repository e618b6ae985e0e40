"""Reads requests and replies, with one module for each protocol that providers speak."""
