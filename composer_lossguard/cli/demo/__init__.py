"""`lossguard demo`."""
