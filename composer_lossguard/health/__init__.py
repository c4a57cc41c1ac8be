"""One file for each fault that is only reported: its measurement, rule, message and advice."""
