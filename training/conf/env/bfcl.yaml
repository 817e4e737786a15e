id: ToolBFCL-v0
