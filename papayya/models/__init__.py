"""What papayya reads from model providers: usage, prices and error classes."""
