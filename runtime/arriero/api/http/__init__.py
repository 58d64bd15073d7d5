"""What the two HTTP APIs share: the app, guards, bodies, errors and streams."""
