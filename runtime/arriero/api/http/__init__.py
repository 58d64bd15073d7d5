"""What the two HTTP APIs share: the app, middleware, bodies, errors and streams."""
