"""What the ops on rows share: choosing a route, and being a custom op."""
