"""`lossguard report`: reads the guard's folder, and says how the run went and why."""
