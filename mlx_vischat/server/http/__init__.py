"""What stands in front of the routes: guards, limits, errors and logging."""
