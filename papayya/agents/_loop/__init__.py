"""The turn loop, and each kind of step that it makes."""
