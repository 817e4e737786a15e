"""Linear layers for sampling on a CPU, where a pass has few rows and the plain kernel spends it rearranging weights."""

import torch
from torch import Tensor, nn


class PackedLinear(nn.Module):
    """An inference-only copy of a layer, with the weight already in oneDNN's own layout."""

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self.bias: Tensor | None = None
        for kind, parameter in layer.named_parameters():
            self.load(kind, parameter.detach())

    def load(self, kind: str, value: Tensor) -> None:
        if kind == "weight":
            self._weight = torch.ops.mkldnn._reorder_linear_weight(value, None)
        else:
            self.bias = value.clone()

    @property
    def weight(self) -> Tensor:
        """For the few architectures that read it themselves."""
        dense: Tensor = self._weight.to_dense()
        return dense

    def forward(self, inputs: Tensor) -> Tensor:
        outputs: Tensor = torch.ops.mkldnn._linear_pointwise(inputs, self._weight, self.bias, "none", [], "")
        return outputs


def pack_linears(model: nn.Module) -> dict[str, list[tuple[PackedLinear, str]]]:
    """Returns, by a parameter's name, the layers that hold a copy of it and its name in them. It may be tied."""
    if not (torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")):
        return {}
    names = {parameter: name for name, parameter in model.named_parameters()}
    copies: dict[str, list[tuple[PackedLinear, str]]] = {}
    for name, module in list(model.named_modules()):
        if type(module) is nn.Linear:
            model.set_submodule(name, packed := PackedLinear(module))
            for kind, parameter in module.named_parameters():
                copies.setdefault(names[parameter], []).append((packed, kind))
    return copies
