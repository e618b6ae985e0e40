"""What the commands that run items in their own process share."""
