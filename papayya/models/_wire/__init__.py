"""What both protocols share in writing requests and reading streams."""
