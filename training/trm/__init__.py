"""The pipeline that builds a tool-call reward model: collect, label, train, score."""
