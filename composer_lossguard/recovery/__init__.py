"""The `rollback` option: restore points, and the four reasons to go back to one."""
