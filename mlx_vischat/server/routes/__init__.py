"""One module for each route, with its request and reply shapes."""
