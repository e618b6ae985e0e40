"""Reads tables of inputs from files."""
