# @package _global_
defaults:
  - torl
  - override /reward: trm

reward:
  discount_padding: false  # As in the paper.
