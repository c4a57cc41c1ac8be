"""What is expected of the loss and of the gradient norm. Several features read it."""
