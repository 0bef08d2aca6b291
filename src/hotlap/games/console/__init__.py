"""What the games with a screen and a controller share."""
