"""Find the layers of one side that play the same part, as the query layers of several heads do.

Such layers read the same data, and their results go on through the same operations until they are joined.
"""

from collections.abc import Callable, Sequence

from parity.layers.moves import MOVES
from parity.layers.step import Step
from parity.matching.binding import Scene
from parity.matching.sites import Site
from parity.program import vocabulary
from parity.program.calls import Composite, Scope
from parity.program.nodes import Node
from parity.program.walks import Flow

_DEPTH = 4  # operations that are followed
_JOINS = ("cat", "stack", "add")
_ORDERED = ("matmul", "mm", "einsum", "dot", "attention")  # in these it matters which operand a value is


def of_step(step: Step, scene: Scene) -> list[Step]:
    """The unpaired Keras steps that play this one's part, itself included, in the order in which they are used."""
    run = scene.run
    readers = set(run.flow.users[step.inputs[0]])
    if len(readers) < 2 or run.program is None:
        return [step]
    nodes = [node for node in run.program.all_nodes() if not isinstance(node, Scope | Composite)]
    users = Flow(nodes).users

    def part(each: Step) -> object:
        shapes = {role: scene.shape(weight) for role, weight in each.weights.items()}
        results = each.nodes[-1].outputs if each.nodes else []
        later = _following(results[0], lambda value: [nodes[index] for index in users[value]]) if results else []
        return each.kind, shapes, each.settings.get("activation"), later

    others = (run.steps[index] for index in run.flow.upstream(run.outputs) if index in readers)
    free = (other for other in others if other.weights and not any(map(scene.map.has_weight, other.weights.values())))
    return [other for other in free if part(other) == part(step)]


def of_site(site: Site, among: Sequence[Site], scene: Scene) -> list[Site]:
    """Those of these sites that play this one's part, in the order in which they are used."""
    sites = scene.sites

    def part(each: Site) -> object:
        later = _following(each.output, lambda value: [sites.graph.ops[index] for index in sites.users.get(value, ())])
        return sites.source_of(each), {role: slot.shape for role, slot in each.slots.items()}, later

    return sorted((other for other in among if part(other) == part(site)), key=lambda other: other.rank)


def _following(value: int, users: Callable[[int], Sequence[Node]]) -> list[tuple[str, int]]:
    """The first few operations that compute anything from a value."""
    found: list[tuple[str, int]] = []
    while len(found) < _DEPTH and (node := next((n for n in users(value) if n.kind not in vocabulary.SIZES), None)):
        if not node.outputs or value in node.outputs or any(word in node.kind.lower() for word in _JOINS):
            break
        if node.kind not in MOVES and node.kind not in vocabulary.MOVES:
            found.append((node.kind, node.inputs.index(value) * any(word in node.kind for word in _ORDERED)))
        value = node.outputs[0]
    return found
