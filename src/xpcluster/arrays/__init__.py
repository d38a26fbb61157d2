"""Input validation, dtype rules, devices and configuration."""
