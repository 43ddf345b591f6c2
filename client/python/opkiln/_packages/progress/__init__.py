"""Follows a package's build, shows it to the user, and keeps what it did."""
