"""What the ranks do about a bad step."""
