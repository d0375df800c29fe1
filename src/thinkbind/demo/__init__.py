"""The two agents of `thinkbind demo`. Each is a standalone script that does not import thinkbind."""
