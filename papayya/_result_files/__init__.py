"""Writes the results of runs as tables, with or without the columns of their inputs."""
