"""An algorithm's state made usable: a policy, and the playing of episodes."""
