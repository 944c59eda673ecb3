"""Empty, until a program adds settings."""
