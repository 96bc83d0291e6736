"""Every name of a dependency that its makers call private. tests/test_private_apis.py holds each to its meaning."""
