"""What Stable-Baselines3's users type, and what to use here."""

_SCHEDULE = 'Use epsilon, as in "linear(1, 0.05, fraction=0.1)".'
_NETWORK = "Use hidden for the layers, activation_fn, or --network for a network of your own."
_HER = "Hindsight replay is the setting her of dqn, td3 and sac, and is on for a goal environment."

ALGORITHMS = {
    "her": _HER,
    "a2c": "A2C is the synchronous form of A3C: use --algo a3c --runner sync.",
    "ddpg": "Use its successor, --algo td3.",
    **dict.fromkeys(("ddqn", "doubledqn"), "Use --algo dqn, which is double DQN by default."),
    "duelingdqn": "Use --algo dqn --set dueling=true.",
    "qrdqn": "Use --algo dqn --set quantiles=16.",
    "crossq": "Use --algo sac --set batch_norm=true, or --preset sample-efficient.",
    "maskableppo": "Use --algo ppo, which finds action masks by itself.",
    **dict.fromkeys(("recurrentppo", "ppolstm"), "Use --algo ppo --set recurrent=lstm."),
}

ADVICE = {
    **dict.fromkeys(("total_timesteps", "n_timesteps", "timesteps"), "Use steps."),
    **dict.fromkeys(("n_envs", "num_envs"), "Use envs."),
    **dict.fromkeys(("policy_kwargs", "features_extractor_class"), _NETWORK),
    **dict.fromkeys(("exploration_fraction", "exploration_initial_eps"), _SCHEDULE),
    **dict.fromkeys(("log_dir", "tensorboard_log"), "Use out: TensorBoard reads the run's folder."),
    **dict.fromkeys(("verbose", "progress_bar"), "Progress is shown unless you give quiet."),
    **dict.fromkeys(("use_sde", "sde_sample_freq"), "There is no gSDE. For PPO, noisy is near it."),
    **dict.fromkeys(("her", "replay_buffer_class", "replay_buffer_kwargs"), _HER),
    "exploration_final_eps": _SCHEDULE,
    "exploration_bonus": "Use --algo ppo or --algo pqn, which have it.",
    **dict.fromkeys(("env_wrapper", "wrapper", "wrappers"), "Use --wrapper (wrapper= in Python)."),
    "n_stack": "Use frame_stack.",
    "net_arch": "Use hidden.",
    "policy": "Leave it out: the network follows from the observation space.",
    "normalize": "Use norm_obs and norm_reward, which are on by default for PPO.",
    "eval_freq": "Use eval_every.",
    "n_eval_episodes": "Use eval_episodes.",
    "save_freq": "Use checkpoint_every.",
    "log_interval": "Use log_every.",
    "lstm_hidden_size": "Use recurrent=lstm and recurrent_size.",
    "reset_num_timesteps": "To go on with a run, use resume.",
}
