"""`lossguard report`."""
