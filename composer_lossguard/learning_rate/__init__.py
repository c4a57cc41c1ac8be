"""The `lr_scale` option, and the cut that a rollback makes."""
