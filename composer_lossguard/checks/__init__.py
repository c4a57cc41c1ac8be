"""What a rank observes on its own. Nothing here decides."""
