"""The public functions: one module per command. Each validates its arguments and calls the packages below."""
