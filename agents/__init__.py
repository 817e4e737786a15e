"""Models as agents: chat rendering, samplers, the rollout loop and the prefix forest."""
