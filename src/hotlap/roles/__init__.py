"""Actor, Buffer and Learner: the parts of training, which a runner places."""
