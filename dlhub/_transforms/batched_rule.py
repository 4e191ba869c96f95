"""The gradient rule of a batched kernel whose original has one."""

from collections.abc import Sequence

from dlhub._arrays.reading import checked_framework
from dlhub._base.aliases import Argument, Array, Gradient
from dlhub._kernels.core import GradientRule
from dlhub._kernels.derivations import Request, Wiring
from dlhub._kernels.rules import checked_gradients
from dlhub._signatures.signature import Signature, inputs_of


class BatchedRule:
    """The original's rule, mapped over the batch by the caller's framework."""

    def __init__(
        self, name: str, signature: Signature, rule: GradientRule, request: Request, wiring: Wiring
    ) -> None:
        self._name, self._signature, self.__wrapped__ = name, signature, rule
        given = wiring.sources[: len(inputs_of(signature))]  # sizes may follow
        self._batched = [i for i, source in enumerate(given) if source.position in request.inputs]

    def __call__(
        self, inputs: Sequence[Argument], outputs: Sequence[Array], grads: Sequence[Gradient]
    ) -> list[Gradient]:
        def of_example(
            batched: dict[int, Array], results: Sequence[Array], present: dict[int, Array]
        ) -> dict[int, Array]:
            count = len(inputs_of(self._signature))
            example = tuple(batched.get(i, each) for i, each in enumerate(inputs[:count]))
            found = self.__wrapped__(example, results, tuple(map(present.get, range(len(grads)))))
            found = checked_gradients(self._name, self._signature, found)
            return {i: each for i, each in enumerate(found) if hasattr(each, "shape")}

        tracing = checked_framework(self._name, outputs[0]).tracing
        assert tracing is not None
        found = tracing.vmap(of_example)(
            {i: inputs[i] for i in self._batched},
            outputs,
            {i: grad for i, grad in enumerate(grads) if grad is not None},
        )
        # What every example shares gets the sum of their gradients.
        found |= {i: each.sum(0) for i, each in found.items() if i not in self._batched}
        return [found.get(i) for i in range(len(inputs))]
