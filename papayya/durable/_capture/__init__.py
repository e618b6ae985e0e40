"""Catches the model requests that any library sends, and makes them part of the active item."""
