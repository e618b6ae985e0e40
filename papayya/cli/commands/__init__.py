"""One module for each command, named for what is typed."""
