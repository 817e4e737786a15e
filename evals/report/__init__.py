"""One page that shows what a run did, and why each call got its credit."""
