"""What the providers' protocols share in writing requests and reading streams."""
