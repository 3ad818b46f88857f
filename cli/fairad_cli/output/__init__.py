"""Print the results of commands."""
