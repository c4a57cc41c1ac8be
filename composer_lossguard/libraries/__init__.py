"""Every use of a private name of Composer, torch or another library. tests/libraries pins each one."""
