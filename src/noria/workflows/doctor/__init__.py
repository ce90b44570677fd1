"""What limits this machine: facts are gathered first, and then priced by pure functions."""
