from toolgym.envs import ToolEnv, ToolError, tool


class Gift(ToolEnv):
    """Looking up and wrapping may come in either order. Shipping needs both."""

    task_file = "tasks.jsonl"

    @tool
    def look_up_address(self, name: str) -> str:
        """Find where a person lives."""
        if name not in self.state["addresses"]:
            raise ToolError(f"No address is known for {name}.")
        return self.state["addresses"][name]

    @tool
    def wrap(self, item: str) -> None:
        """Wrap an item as a gift."""
        if self.state["items"].get(item) != "in stock":
            raise ToolError(f"No unwrapped {item} is in stock.")
        self.state["items"][item] = "wrapped"

    @tool
    def ship(self, item: str, address: str) -> None:
        """Ship a wrapped item."""
        if self.state["items"].get(item) != "wrapped":
            raise ToolError(f"No wrapped {item} is here.")
        self.state["items"][item] = f"shipped to {address}"
