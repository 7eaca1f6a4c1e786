"""What storing, moving and recovering a large session does to a small one beside it."""
