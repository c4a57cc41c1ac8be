"""Every use of a private name of a host library. tests/test_host.py pins each one."""
