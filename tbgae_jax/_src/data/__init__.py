"""From logs and rollouts to arrays on a mesh."""
