"""What the commands print. Internal."""
