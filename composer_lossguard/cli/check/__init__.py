"""`lossguard check`: checks a training YAML and the data that it names, before any GPU is booked."""
