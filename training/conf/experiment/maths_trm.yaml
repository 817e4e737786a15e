# @package _global_
defaults:
  - torl
  - override /reward: trm
