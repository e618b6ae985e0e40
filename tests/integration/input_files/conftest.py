from input_reading import read  # noqa: F401
