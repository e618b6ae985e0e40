"""Finds the record that belongs to each call when an item resumes."""
