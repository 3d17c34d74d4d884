"""Sort the differences in structure by what they leave to compare."""

from dataclasses import dataclass, field

from parity.matching.differences import OtherOrder, OtherSize
from parity.measure.plan import Plan
from parity.rules import rounding, sizes, structure
from parity.rules.draft import Draft
from parity.torch_side.model import TorchModel


@dataclass
class Structure:
    notes: list[Draft] = field(default_factory=list)
    made_up_for: list[Draft] = field(default_factory=list)  # the graph was edited, so all can still be compared
    breaking: list[Draft] = field(default_factory=list)  # these leave a step that cannot be compared
    following: list[Draft] = field(default_factory=list)  # sizes that may only follow from an earlier finding
    steps: set[int | None] = field(default_factory=set)  # the Keras steps that cannot be compared
    ops: set[int] = field(default_factory=set)  # and the PyTorch operations
    values: set[int | None] = field(default_factory=set)  # and the values around a layer that runs too early

    @classmethod
    def of(cls, plan: Plan, model: TorchModel) -> "Structure":
        pairing, run = plan.pairing, plan.run
        found = cls(made_up_for=list(rounding.precision(pairing, run, plan.outline)))
        found.breaking += rounding.randomness(pairing, run)
        found.steps.update(draft.step for draft in found.breaking)
        found.ops.update(rounding.hidden_draws(pairing.graph))
        narrow = set()  # attention layers whose heads have another width, so that none of their projections can pair
        for difference in pairing.differences:
            draft, site = (
                structure.describe(difference, structure.Sides(pairing, run, plan.outline, model)),
                difference.site,
            )
            if structure.is_harmless(difference, model):
                found.notes.append(draft)
            elif difference.is_comparable:
                found.made_up_for.append(draft)
            else:
                layer = run.steps[draft.step or 0].layer
                follows = isinstance(difference, OtherSize) and sizes.follows_from_input(difference, pairing, run)
                (found.following if follows or layer in narrow else found.breaking).append(draft)
                narrow |= {layer} if draft.rule == "attention-head-width" and not follows else set()
                found.steps.add(difference.step)
                found.ops |= {site.op} if site else set()
                found.values |= {site.data, site.output} if site and isinstance(difference, OtherOrder) else set()
        return found

    @property
    def is_whole(self) -> bool:
        """Whether every layer has a counterpart that can take its weights."""
        return not (self.steps or self.ops)

    def excused(self, plan: Plan) -> set[int]:
        """The anchors that are bound to differ, for a reason that is reported already."""
        early = {plan.anchors[value].tensor for value in self.values if value in plan.anchors}
        return {
            value
            for value, segment in (() if self.is_whole else plan.segments.items())
            if self.ops.intersection(segment.ops)
            or self.steps.intersection(plan.regions[value])
            or self.values.intersection([value, *segment.starts])
            or plan.anchors[value].tensor in early
            or any(early.intersection(plan.steps[index].inputs) for index in plan.regions[value])
        }
