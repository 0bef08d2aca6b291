"""A trained policy in use: acting, playing episodes, scores and export."""
