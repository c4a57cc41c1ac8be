"""What the preset adds: replay, dropping rows, the state machine, snapshots and the learning-rate cut."""
