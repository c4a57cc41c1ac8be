"""The `rows` option: finding bad rows, and leaving them out of their step."""
