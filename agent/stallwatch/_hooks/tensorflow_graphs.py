"""Reads from a TensorFlow graph what calling it will do.

No Python runs inside a graph, and markers in it would cost a tenth of a short step.
"""

from __future__ import annotations

from stallwatch._types import Any, Function, Iterator

_CALLS = ("PartitionedCall", "StatefulPartitionedCall")
_CONDITIONS = ("If", "StatelessIf")
_BODIES = {
    "While": ("cond", "body"),
    "StatelessWhile": ("cond", "body"),
    "Case": ("branches",),
    "StatelessCase": ("branches",),
}


def unconverted(function: Function) -> Function:
    """Mark a function so that AutoGraph does not rewrite it when a traced function calls it."""
    function.autograph_info__ = None  # type: ignore[attr-defined]
    return function


class Scope:
    """One graph, as called from one place."""

    def __init__(self, graph: Any, outer: Scope | None, caller: Any, is_sure: bool) -> None:
        self.graph = graph
        self.outer = outer
        self.is_sure: bool = is_sure and (outer is None or outer.is_sure)
        """It runs exactly once in every call."""
        self.prefix: str = outer.prefix if outer else ""
        self.arguments: dict[str, Any] = {}
        """For each of its placeholders, the caller's tensor."""
        if caller is not None:
            # A branch's operations are already named after it, which a function's are not.
            self.prefix += f"{caller.name}/" if caller.type in _CALLS else ""
            given = list(caller.inputs)[len(caller.inputs) - len(graph.inputs) :]
            self.arguments = {inner.op.name: tensor for inner, tensor in zip(graph.inputs, given)}
        self.reached: dict[str, list[Scope]] = {}

    def origin(self, tensor: Any) -> Any:
        """Return the same value, in the outermost graph that has it."""
        while tensor.op.type in ("Identity", "Squeeze"):
            tensor = tensor.op.inputs[0]
        if self.outer is not None and tensor.op.name in self.arguments:
            return self.outer.origin(self.arguments[tensor.op.name])
        return tensor

    def _enter(self, op: Any, function: Any, is_sure: bool) -> Scope:
        return Scope(self.graph._get_function(function.name).graph, self, op, is_sure)

    def inner_scopes(self, op: Any) -> list[Scope]:
        if op.type in _CALLS:
            return [self._enter(op, op.get_attr("f"), True)]
        if op.type in _CONDITIONS:
            branches = [op.get_attr("else_branch"), op.get_attr("then_branch")]
            # Horovod puts each gradient's reduction under a condition that is a constant.
            test = self.origin(op.inputs[0]).op
            if test.type == "Const" and len(test.get_attr("value").bool_val) == 1:
                return [self._enter(op, branches[test.get_attr("value").bool_val[0]], True)]
            return [self._enter(op, branch, False) for branch in branches]
        found = [op.get_attr(name) for name in _BODIES.get(op.type, ())]
        functions = [one for each in found for one in (each if isinstance(each, list) else [each])]
        return [self._enter(op, function, False) for function in functions]


def operations_run(graph: Any) -> Iterator[tuple[Scope, Any]]:
    """Yield the operations that may run. TensorFlow drops those that nothing depends on."""
    top = Scope(graph, None, None, True)
    needed: list[tuple[Scope, Any, int | None]] = []

    def need(scope: Scope, tensors: Any = (), operations: Any = ()) -> None:
        needed.extend((scope, tensor.op, tensor.value_index) for tensor in tensors)
        needed.extend((scope, op, None) for op in operations)

    need(top, graph.outputs, graph.control_outputs)
    while needed:
        scope, op, output = needed.pop()
        if op.name not in scope.reached:
            inner_scopes = scope.reached[op.name] = scope.inner_scopes(op)
            yield scope, op
            need(scope, op.inputs if op.type not in _CALLS else (), op.control_inputs)
            if scope.outer is not None and op.name in scope.arguments:
                need(scope.outer, [scope.arguments[op.name]])
            for inner in inner_scopes:
                loop_results = inner.graph.outputs if op.type in _BODIES else ()
                need(inner, loop_results, inner.graph.control_outputs)
        if output is not None and op.type not in _BODIES:
            for inner in scope.reached[op.name]:
                need(inner, inner.graph.outputs[output : output + 1])


def trainable_variables(graph: Any) -> dict[str, str]:
    """Map each placeholder that stands for a trainable variable to that variable's id."""
    ids = {id(each.handle): each._unique_id for each in graph.variables if each.trainable}
    return {inner.name: ids[id(handle)] for handle, inner in graph.captures if id(handle) in ids}
