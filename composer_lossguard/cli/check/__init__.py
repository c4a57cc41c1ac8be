"""`lossguard check`: reads the dataset that a training YAML names, before any GPU is booked."""
