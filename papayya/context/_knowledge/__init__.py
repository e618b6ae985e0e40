"""Turns a folder of documents into chunks that can be searched."""
