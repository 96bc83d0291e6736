"""What happens on the login node."""
