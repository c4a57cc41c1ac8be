"""The `lossguard` command. Importing it loads neither torch nor Composer."""
