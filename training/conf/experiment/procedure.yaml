# @package _global_
defaults:
  - procedure_baseline
  - override /reward: procedural
