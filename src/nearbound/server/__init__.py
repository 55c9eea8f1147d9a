"""A read-only HTTP server for a saved file. `app.create_app` makes the application."""
