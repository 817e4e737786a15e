# @package _global_
defaults:
  - search_r1
  - override /reward: trm

reward:
  discount_padding: false  # As in the paper.
