"""A trained policy in use: acting, playing episodes and scores."""
