# @package _global_
defaults:
  - search_r1
  - override /reward: trm
