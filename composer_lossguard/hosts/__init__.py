"""Every use of a private name of a host library. tests/hosts/test_hosts.py pins each one."""
