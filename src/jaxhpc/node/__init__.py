"""What happens on the machine that does the work."""
