"""Reports what the guard sees and does: on the console, in the run's folder, in copies of it, and in alerts."""
