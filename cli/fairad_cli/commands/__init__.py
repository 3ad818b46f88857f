"""One function per command. Its docstring is the command's help text.

Commands import `fairad_cli.output` and the library's modules inside the function, so that `--help` starts quickly.
"""
