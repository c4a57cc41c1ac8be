"""Every use of a private name of a host library. tests/libraries/test_private_names.py pins each one."""
