# @package _global_
env:
  id: ToolBFCL-v0
sampling:
  max_episode_tokens: 32768  # The schemas of a task alone can take 7,000.
